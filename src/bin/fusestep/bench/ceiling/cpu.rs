//! The ceiling's kernels on the CPU.

use std::hint::black_box;
use std::ops::Range;

use anyhow::{Context, Result};
use fearless_simd::{Level, dispatch};
use memmap2::MmapMut;
use rayon::prelude::*;

use super::{BLOCK, COPY_BYTES, Ceiling, Pass, Traffic, gb_per_s, noise};
use crate::bench::timing::wall_ms;

/// Up to this many elements, one thread may be done before the others are awake.
const FEW_ELEMENTS: u64 = 1 << 20;
/// How many runs of visible elements before its use a run is prefetched.
const RUNS_AHEAD: usize = 8;
/// The same within a run.
const ELEMENTS_AHEAD: usize = 192;
const CACHE_LINE: usize = 64;
const PAGE: u64 = 4096;
/// Arrays start this far apart within a page, so that they use different cache sets.
const SKEW: u64 = 7 * CACHE_LINE as u64;

#[derive(Clone, Copy)]
struct Kernel {
    /// The elements of one array to take before going on to the next.
    tile: usize,
    prefetches: bool,
    threaded: bool,
}

pub struct Kernels {
    kernels: Vec<Kernel>,
    passes: Vec<Pass>,
    /// The elements that a thread takes at a time.
    job_len: usize,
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
        let share = traffic.elements / (4 * rayon::current_num_threads() as u64);
        let job_len = share.next_power_of_two().clamp(1 << 12, 1 << 18);
        let window = traffic.window(u64::MAX, job_len);
        let (mut arrays, mut end) = (Vec::new(), 0_u64);
        for (index, block) in (0..).zip(traffic.block_bytes()) {
            let start = end.next_multiple_of(PAGE) + index * SKEW;
            end = start + window / BLOCK * block;
            arrays.push((start as usize..end as usize, block as usize));
        }
        let in_job = |job| traffic.visible(job).map(|run| run.start as u32..run.end as u32);
        let runs = traffic.parts(job_len).map(|job| in_job(job).collect()).collect();
        let job_len = job_len as usize;
        let mut orders = vec![(32, false), (64, false), (256, false), (job_len, false)];
        match traffic.mask {
            Some(_) => orders.push((job_len, true)),
            None => orders.extend([(32, true), (64, true)]),
        }
        let threading = if traffic.elements <= FEW_ELEMENTS { &[false, true][..] } else { &[true] };
        let with_orders = |&threaded| {
            orders.iter().map(move |&(tile, prefetches)| Kernel { tile, prefetches, threaded })
        };
        let kernels = threading.iter().flat_map(with_orders).collect();
        let memory = allocate(end)?;
        Ok(Self { kernels, passes: traffic.passes(), job_len, memory, arrays, runs })
    }
}

fn jobs<'a>(
    mut memory: &'a mut [u8],
    arrays: &[(Range<usize>, usize)],
    len: usize,
) -> Vec<Job<'a>> {
    let mut jobs: Vec<Job> = Vec::new();
    for (range, block) in arrays.iter().rev() {
        let array = memory.split_off_mut(range.start..).expect("the arrays lie in the memory");
        let parts = array[..range.len()].chunks_mut(len / BLOCK as usize * block);
        jobs.resize_with(parts.len(), Job::new);
        jobs.iter_mut().zip(parts).for_each(|(job, part)| job.insert(0, (part, *block)));
    }
    jobs
}

impl Ceiling for Kernels {
    fn names(&self) -> Vec<String> {
        let name = |&Kernel { tile, prefetches, threaded }: &Kernel| {
            let threads = if threaded { "all threads" } else { "one thread" };
            format!("tiles of {tile} on {threads}{}", if prefetches { ", prefetched" } else { "" })
        };
        self.kernels.iter().map(name).collect()
    }

    fn time(&mut self, kernel: usize, repeats: u32) -> Result<f64> {
        let Kernel { tile, prefetches, threaded } = self.kernels[kernel];
        let mut jobs = jobs(&mut self.memory, &self.arrays, self.job_len);
        let total_ms = wall_ms(|| {
            for &Pass { arrays, updates } in (0..repeats).flat_map(|_| &self.passes) {
                let work = |(job, runs): (&mut Job, &Vec<_>)| {
                    let tile = if updates || arrays > 1 { tile } else { self.job_len };
                    let (read, arrays) = (if updates { 1 } else { arrays }, &mut job[..arrays]);
                    dispatch!(Level::new(), _ => sweep(arrays, read, runs, tile, prefetches));
                };
                for window in self.runs.chunks(jobs.len()) {
                    match threaded {
                        true => jobs.par_iter_mut().zip(window).with_max_len(2).for_each(work),
                        false => jobs.iter_mut().zip(window).for_each(work),
                    }
                }
            }
            Ok(())
        })?;
        Ok(total_ms / f64::from(repeats))
    }
}

/// Reads the first `read` arrays, and adds what it has read so far to the others.
#[inline(always)]
fn sweep(
    arrays: &mut [(&mut [u8], usize)],
    read: usize,
    runs: &[Range<u32>],
    tile: usize,
    prefetches: bool,
) {
    let mut key = 0_u64;
    let mut ahead = if prefetches { runs.iter() } else { [].iter() };
    ahead.by_ref().take(RUNS_AHEAD).for_each(|run| prefetch(arrays, run));
    for run in runs {
        ahead.next().into_iter().for_each(|run| prefetch(arrays, run));
        let (mut start, run_end) = (run.start as usize, run.end as usize);
        while start < run_end {
            let end = run_end.min(start + tile);
            if prefetches && end + ELEMENTS_AHEAD <= run_end {
                prefetch(arrays, &((start + ELEMENTS_AHEAD) as u32..(end + ELEMENTS_AHEAD) as u32));
            }
            let (only_read, updated) = arrays.split_at_mut(read);
            let bytes = |block| byte_range(start..end, block);
            for (array, block) in only_read {
                let (words, rest) = array[bytes(*block)].as_chunks();
                key = words.iter().fold(key, |key, word| key ^ u64::from_ne_bytes(*word));
                // The ends lie on the same cache lines as the bytes between them.
                if let [first, .., last] = rest {
                    key ^= u64::from(first ^ last);
                }
            }
            for (array, block) in updated {
                let (vectors, rest) = array[bytes(*block)].as_chunks_mut();
                vectors.iter_mut().for_each(|vector| add(key, vector));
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
fn byte_range(elements: Range<usize>, block: usize) -> Range<usize> {
    elements.start * block / BLOCK as usize..elements.end * block / BLOCK as usize
}

/// Asks for the start of a run. The hardware picks a longer one up by itself.
#[inline(always)]
fn prefetch(arrays: &[(&mut [u8], usize)], run: &Range<u32>) {
    let start = run.start as usize..run.end.min(run.start + 256) as usize;
    for (array, block) in arrays {
        let bytes = &array[byte_range(start.clone(), *block)];
        for _byte in bytes.iter().step_by(CACHE_LINE).chain(bytes.last()) {
            // SAFETY: every x86-64 has SSE, and a prefetch is only a hint. It takes a sixth off
            // the time for scattered rows.
            #[cfg(target_arch = "x86_64")]
            unsafe {
                use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
                _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(_byte).cast());
            }
        }
    }
}

#[inline(always)]
fn add(key: u64, vector: &mut [u8; 32]) {
    let lanes: [u64; 4] = bytemuck::cast(*vector);
    *vector = bytemuck::cast(lanes.map(|lane| lane.wrapping_add(key)));
}

pub fn copy_gb_per_s() -> Result<f64> {
    let (source, mut target) = (allocate(COPY_BYTES)?, allocate(COPY_BYTES)?);
    let share = source.len().div_ceil(rayon::current_num_threads());
    gb_per_s(COPY_BYTES, 1, |_| {
        wall_ms(|| {
            let pairs = target.par_chunks_mut(share).zip(source.par_chunks(share));
            pairs.for_each(|(target, source)| target.copy_from_slice(source));
            Ok(())
        })
    })
}
