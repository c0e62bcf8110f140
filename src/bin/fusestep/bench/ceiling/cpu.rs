//! The ceiling's kernels on the CPU.

use std::hint::black_box;
use std::ops::Range;

use anyhow::{Context, Result};
use memmap2::MmapMut;
use rayon::prelude::*;

use super::{BLOCK, COPY_BYTES, Ceiling, Traffic, gb_per_s, noise};
use crate::bench::timing::wall_ms;

/// The elements that a thread takes at a time.
const JOB: u64 = 1 << 14;
/// Up to this many jobs, one thread may be done before the others are awake.
const FEW_JOBS: usize = 64;
const PAGE: u64 = 4096;
/// Arrays start this far apart within a page, so that they use different cache sets.
const SKEW: u64 = 7 * 64;

type Vector = [u64; 4];

#[derive(Clone, Copy)]
struct Kernel {
    /// The elements of one array to take before going on to the next.
    tile: usize,
    threaded: bool,
}

pub struct Kernels {
    kernels: Vec<Kernel>,
    passes: &'static [bool],
    memory: MmapMut,
    /// Where each array is, and its bytes in a block. The gradients come first.
    arrays: Vec<(Range<usize>, usize)>,
    /// The visible elements of each job.
    runs: Vec<Vec<Range<u32>>>,
}

/// One job's part of each array, with the array's bytes in a block.
type Job<'a> = Vec<(&'a mut [u8], usize)>;

/// Memory like the optimizer's own, with every page touched.
fn allocate(bytes: u64) -> Result<MmapMut> {
    let mut memory = MmapMut::map_anon(bytes as usize)
        .with_context(|| format!("out of memory for {bytes} bytes to measure the ceiling in"))?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    let noise = noise();
    memory.par_chunks_mut(noise.len()).for_each(|part| part.copy_from_slice(&noise[..part.len()]));
    Ok(memory)
}

impl Kernels {
    pub fn new(traffic: &Traffic) -> Result<Self> {
        let window = traffic.window(u64::MAX, JOB);
        let (mut arrays, mut end) = (Vec::new(), 0_u64);
        for (index, block) in (0..).zip(traffic.block_bytes()) {
            let start = end.next_multiple_of(PAGE) + index * SKEW;
            end = start + window / BLOCK * block;
            arrays.push((start as usize..end as usize, block as usize));
        }
        let in_job = |job| traffic.visible(job).map(|run| run.start as u32..run.end as u32);
        let runs: Vec<_> = traffic.parts(JOB).map(|job| in_job(job).collect()).collect();
        let threading: &[bool] = match runs.len() {
            1 => &[false],
            ..=FEW_JOBS => &[false, true],
            _ => &[true],
        };
        let tiles = |&threaded| [32, 64, 256, JOB as usize].map(|tile| Kernel { tile, threaded });
        let kernels = threading.iter().flat_map(tiles).collect();
        Ok(Self { kernels, passes: traffic.passes(), memory: allocate(end)?, arrays, runs })
    }
}

fn jobs<'a>(mut memory: &'a mut [u8], arrays: &[(Range<usize>, usize)]) -> Vec<Job<'a>> {
    let mut jobs: Vec<Job> = Vec::new();
    for (range, block) in arrays.iter().rev() {
        let array = memory.split_off_mut(range.start..).expect("the arrays lie in the memory");
        let parts = array[..range.len()].chunks_mut((JOB / BLOCK) as usize * block);
        jobs.resize_with(parts.len(), Job::new);
        jobs.iter_mut().zip(parts).for_each(|(job, part)| job.insert(0, (part, *block)));
    }
    jobs
}

impl Ceiling for Kernels {
    fn names(&self) -> Vec<String> {
        let name = |Kernel { tile, threaded }: &Kernel| {
            format!("tiles of {tile} on {}", if *threaded { "all threads" } else { "one thread" })
        };
        self.kernels.iter().map(name).collect()
    }

    fn time(&mut self, kernel: usize) -> Result<f64> {
        let Kernel { tile, threaded } = self.kernels[kernel];
        let mut jobs = jobs(&mut self.memory, &self.arrays);
        wall_ms(|| {
            for &updates in self.passes {
                let work = |(job, runs): (&mut Job, &Vec<_>)| match updates {
                    true => sweep(job, runs, tile),
                    false => sweep(&mut job[..1], runs, JOB as usize),
                };
                for window in self.runs.chunks(jobs.len()) {
                    match threaded {
                        true => jobs.par_iter_mut().zip(window).with_max_len(32).for_each(work),
                        false => jobs.iter_mut().zip(window).for_each(work),
                    }
                }
            }
            Ok(())
        })
    }
}

/// Reads the first array, and adds what it has read so far to the others.
#[multiversion::multiversion(targets("x86_64+avx2+avx512f+avx512vl", "x86_64+avx2"))]
fn sweep(arrays: &mut [(&mut [u8], usize)], runs: &[Range<u32>], tile: usize) {
    let [(grads, grad_block), updated @ ..] = arrays else { return };
    let mut key = Vector::default();
    for run in runs {
        let (mut start, run_end) = (run.start as usize, run.end as usize);
        while start < run_end {
            let end = run_end.min(start + tile);
            let bytes = |block| start * block / BLOCK as usize..end * block / BLOCK as usize;
            let (vectors, rest) = grads[bytes(*grad_block)].as_chunks();
            vectors.iter().for_each(|vector| key = add(key, vector));
            // The ends lie on the same cache lines as the bytes between them.
            if let [first, .., last] = rest {
                key = key.map(|lane| lane ^ u64::from(first ^ last));
            }
            for (array, block) in &mut *updated {
                let (vectors, rest) = array[bytes(*block)].as_chunks_mut();
                vectors.iter_mut().for_each(|vector| *vector = bytemuck::cast(add(key, vector)));
                if let [first, .., last] = rest {
                    (*first, *last) = (!*first, !*last);
                }
            }
            start = end;
        }
    }
    black_box(key);
}

#[inline(always)]
fn add(key: Vector, bytes: &[u8; size_of::<Vector>()]) -> Vector {
    let lanes: Vector = bytemuck::cast(*bytes);
    std::array::from_fn(|lane| key[lane].wrapping_add(lanes[lane]))
}

pub fn copy_gb_per_s() -> Result<f64> {
    let (source, mut target) = (allocate(COPY_BYTES)?, allocate(COPY_BYTES)?);
    let share = source.len().div_ceil(rayon::current_num_threads());
    gb_per_s(COPY_BYTES, || {
        let pairs = target.par_chunks_mut(share).zip(source.par_chunks(share));
        pairs.for_each(|(target, source)| target.copy_from_slice(source));
        Ok(())
    })
}
