//! The scratch memory that all batches share, and the dispatches that iterate each.

use bytemuck::{Pod, Zeroable};
use rustc_hash::FxHashMap;

use super::batches::{Batch, matrix_bytes, padded};
use crate::error::Result;
use crate::gpu::device::Gpu;
use crate::gpu::pipelines::{MULTIPLY, NORMALIZE, grid};
use crate::gpu::range::{ALIGNMENT, BufferRange};
use crate::gpu::shader::{CONTROL_THREADS, Shader};
use crate::limits;
use crate::rules::iteration::{Product, SLOTS, Stored};

/// The side of the part of a product that one workgroup computes.
const TILE: usize = 64;
/// The most terms that one dispatch sums. A longer sum in f32 loses digits, and lavapipe cuts off a
/// very long loop.
const MAX_DEPTH: usize = 8192;
/// The most workgroups that share one matrix's norm.
const MAX_SLICES: u32 = 64;
/// The size of the shader's `Totals`.
const PARTIAL_BYTES: u64 = 8;

/// Twin: `shaders/muon/normalize.wgsl`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::gpu) struct Normalization {
    pub slices: u32,
    pub rows: u32,
    pub columns: u32,
    pub size: u32,
    pub row: u32,
    pub eps: f32,
    pub factor: f32,
}

/// Twin: `shaders/muon/product.wgsl`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::gpu) struct MatrixLayout {
    pub size: u32,
    pub row: u32,
    pub transposed: u32,
    pub padding: u32,
}

/// Twin: `Product` in `shaders/muon/product.wgsl`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::gpu) struct ProductJob {
    pub left: MatrixLayout,
    pub right: MatrixLayout,
    pub result: MatrixLayout,
    pub matrices: u32,
    pub rows: u32,
    pub columns: u32,
    pub symmetric: u32,
    pub depth_start: u32,
    pub depth_end: u32,
    pub scale: f32,
    pub left_share: f32,
    pub diagonal: f32,
}

fn blocks(len: usize) -> u32 {
    len.div_ceil(4) as u32
}

fn layout((Stored { rows, columns, .. }, transposed): (Stored, bool)) -> MatrixLayout {
    let row = blocks(columns);
    MatrixLayout { size: padded(rows) as u32 * row, row, transposed: transposed.into(), padding: 0 }
}

/// A dispatch before it has its bindings.
struct Job {
    shader: Shader,
    words: Vec<u32>,
    /// The buffers that it binds after those words. The one past the slots has partial sums.
    buffers: Vec<usize>,
    grid: [u32; 2],
}

fn normalize(batch: &Batch) -> [Job; 2] {
    let [rows, columns] = batch.shape;
    let MatrixLayout { size, row, .. } = layout((Stored { slot: 0, rows, columns }, false));
    let job = Normalization {
        slices: size.div_ceil(16 * CONTROL_THREADS).min(MAX_SLICES),
        rows: rows as u32,
        columns: columns as u32,
        size,
        row,
        eps: batch.iteration.eps as f32,
        factor: batch.iteration.start_factor(batch.shape) as f32,
    };
    [Shader::SumSquares, Shader::Divide].map(|shader| Job {
        shader,
        words: bytemuck::pod_collect_to_vec(&[job]),
        buffers: vec![0, SLOTS],
        grid: [job.slices, batch.matrices as u32],
    })
}

fn multiply(product: Product, matrices: usize) -> impl Iterator<Item = Job> {
    let Product { target, factors: [left, right], .. } = product;
    let tiles = target.rows.div_ceil(TILE) * target.columns.div_ceil(TILE);
    (0..product.depth()).step_by(MAX_DEPTH).map(move |start| {
        let job = ProductJob {
            left: layout(left),
            right: layout(right),
            result: layout((target, false)),
            matrices: matrices as u32,
            rows: blocks(target.rows),
            columns: blocks(target.columns),
            symmetric: product.symmetric.into(),
            depth_start: blocks(start),
            depth_end: blocks(product.depth().min(start + MAX_DEPTH)),
            scale: product.scale,
            left_share: product.left_share,
            diagonal: product.diagonal,
        };
        Job {
            shader: Shader::Multiply,
            words: bytemuck::pod_collect_to_vec(&[job]),
            buffers: vec![left.0.slot, right.0.slot, target.slot],
            grid: grid((tiles * matrices) as u32),
        }
    })
}

#[derive(Debug)]
struct Launch {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    offset: u32,
    grid: [u32; 2],
}

/// The iterations of all batches.
#[derive(Debug)]
pub(in crate::gpu) struct Iterations {
    batches: Vec<Batch>,
    /// Each slot, then the partial sums, then the jobs.
    buffers: Vec<wgpu::Buffer>,
    /// For each batch, its dispatches and the slot in which its result ends.
    launches: Vec<(Vec<Launch>, usize)>,
}

impl Iterations {
    /// There is at least one batch.
    pub fn new(gpu: &Gpu, batches: Vec<Batch>) -> Result<Self> {
        let jobs = batches.iter().map(|batch| {
            let (products, last_slot) = batch.iteration.products(batch.shape);
            let products =
                products.into_iter().flat_map(|product| multiply(product, batch.matrices));
            (normalize(batch).into_iter().chain(products).collect(), last_slot)
        });
        Self::of_jobs(gpu, jobs.collect(), batches)
    }

    /// Only `product`, for each matrix of `batch`.
    pub fn of_product(gpu: &Gpu, batch: Batch, product: Product) -> Result<Self> {
        let jobs = multiply(product, batch.matrices).collect();
        Self::of_jobs(gpu, vec![(jobs, product.target.slot)], vec![batch])
    }

    fn of_jobs(gpu: &Gpu, jobs: Vec<(Vec<Job>, usize)>, batches: Vec<Batch>) -> Result<Self> {
        let scratch = |buffer| {
            let bytes = |batch: &Batch| match buffer {
                SLOTS => PARTIAL_BYTES * u64::from(normalize(batch)[0].grid[0]),
                slot => matrix_bytes(batch.shape, slot),
            };
            let most = batches.iter().map(|batch| batch.matrices as u64 * bytes(batch)).max();
            gpu.storage("fusestep scratch", most.unwrap_or(0), wgpu::BufferUsages::empty())
        };
        let mut buffers: Vec<_> = (0..=SLOTS).map(scratch).collect();
        let mut words = Vec::new();
        for job in jobs.iter().flat_map(|(jobs, _)| jobs) {
            words.extend(&job.words);
            words.resize(words.len().next_multiple_of(ALIGNMENT as usize / 4), 0);
        }
        let bytes = size_of_val(&words[..]) as u64;
        let what = || format!("the table of muon's products, with {bytes} bytes,");
        limits::check(bytes, gpu.limits.max_buffer_size, what)?;
        let table = gpu.constant("fusestep products", &words)?;

        let (mut bound, mut offsets) = (FxHashMap::default(), (0..).step_by(ALIGNMENT as usize));
        let mut launch = |job: Job| {
            let accesses = if job.shader == Shader::Multiply { &MULTIPLY[..] } else { &NORMALIZE };
            let bindings = bound.entry(job.buffers).or_insert_with_key(|used| {
                let mut ranges = vec![BufferRange::new(&table, 0, ALIGNMENT)];
                ranges.extend(used.iter().map(|&buffer| BufferRange::whole(&buffers[buffer])));
                gpu.pipelines.bind(accesses, &ranges)
            });
            Ok(Launch {
                pipeline: gpu.pipelines.get(job.shader)?,
                bindings: bindings.clone(),
                offset: offsets.next().expect("the offsets have no end"),
                grid: job.grid,
            })
        };
        let launches = jobs
            .into_iter()
            .map(|(jobs, slot)| {
                Ok((jobs.into_iter().map(&mut launch).collect::<Result<_>>()?, slot))
            })
            .collect::<Result<_>>()?;
        buffers.push(table);
        Ok(Self { batches, buffers, launches })
    }

    pub fn batches(&self) -> &[Batch] {
        &self.batches
    }

    pub fn slot(&self, slot: usize) -> &wgpu::Buffer {
        &self.buffers[slot]
    }

    /// The slot in which a batch's result ends.
    pub fn last_slot(&self, batch: usize) -> usize {
        self.launches[batch].1
    }

    pub fn dispatches(&self) -> usize {
        self.launches.iter().map(|(launches, _)| launches.len()).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.buffers.iter().map(wgpu::Buffer::size).sum()
    }

    pub fn record(&self, pass: &mut wgpu::ComputePass, batch: usize) {
        for Launch { pipeline, bindings, offset, grid: [width, height] } in &self.launches[batch].0
        {
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, bindings, &[*offset]);
            pass.dispatch_workgroups(*width, *height, 1);
        }
    }
}
