//! Lays out a tensor's pool, and builds the dispatches that fold its sums. Twins: `shaders/pool/`.
//!
//! A pool lies where the state that it stands in for would, so it needs no binding of its own. The
//! moments are followed by scratch memory, which is zero between steps wherever `sum` adds to it.

use bytemuck::{Pod, Zeroable};

use super::control::SharedBuffers;
use super::device::Gpu;
use super::parts::Parts;
use super::pipelines::{FOLD, dispatch};
use super::range::BufferRange;
use super::scratch::Scratch;
use super::shader::{CONTROL_THREADS, Shader};
use super::store::GpuHome;
use super::variant::Pass;
use crate::error::Result;
use crate::model::layout::{Array, Lot};
use crate::optimizer::run::Run;
use crate::rules::pool::Pool;

/// About how many numbers each thread of a fold adds up.
const FOLDED: usize = 8;

/// The shader's `Pool`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct PoolEntry {
    pub columns: u32,
    pub rows: u32,
    pub row_parts: u32,
    pub column_parts: u32,
    pub row_factors: u32,
    pub column_moments: u32,
    pub row_sums: u32,
    pub column_sums: u32,
}

/// The shader's `Fold`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Fold {
    pub tensor: u32,
    pub first_workgroup: u32,
    pub lines: u32,
    pub len: u32,
    pub team: u32,
    pub source: u32,
    pub destination: u32,
    pub divides: u32,
}

/// A pool in its buffer.
#[derive(Clone, Copy)]
pub(super) struct Placed<'a> {
    pool: Pool,
    buffer: &'a wgpu::Buffer,
    row_moments: u32,
    pub entry: PoolEntry,
}

impl<'a> Placed<'a> {
    /// For a tensor that has its state. `None` if it has no pool, or no elements.
    pub fn of(run: &'a Run<GpuHome>, position: usize) -> Option<Self> {
        let tensor = &run.description.tensors[position];
        let rule = &run.description.group_of(tensor).rule;
        let (slot, pool) = (rule.pooling()?.slot, rule.pool(&tensor.shape)?);
        let segment = run.records[position].home.segment(Lot::State, 0)?;
        let word = |slot| (segment.locate(Array::State(slot), 0).1 / 4) as u32;
        let (Scratch { parts, lens }, row_sums) = (Scratch::of(pool), segment.scratch() / 4);
        let column_sums = row_sums + lens[0] as u32;
        let entry = PoolEntry {
            columns: pool.columns as u32,
            rows: pool.rows as u32,
            row_parts: parts[0] as u32,
            column_parts: parts[1] as u32,
            row_factors: if pool.is_factored { column_sums + lens[1] as u32 } else { word(slot) },
            column_moments: if pool.is_factored { word(slot + 1) } else { 0 },
            row_sums,
            column_sums,
        };
        let (buffer, _) = segment.locate(Array::State(slot), 0);
        Some(Self { pool, buffer, row_moments: word(slot), entry })
    }

    /// Those of the first stage, and of the second.
    fn folds(&self, position: usize) -> impl Iterator<Item = Fold> + use<> {
        let (Self { pool, entry, row_moments, .. }, [rows, columns]) = (*self, self.pool.moments());
        let fold = |lines: usize, len: u32, source, destination, divides| Fold {
            tensor: position as u32,
            first_workgroup: 0,
            lines: lines as u32,
            len,
            team: len.div_ceil(FOLDED as u32).next_power_of_two().min(CONTROL_THREADS),
            source,
            destination,
            divides,
        };
        let matrices = if pool.is_factored { pool.matrices } else { 0 };
        let folds = [
            fold(rows, entry.row_parts, entry.row_sums, row_moments, 0),
            fold(columns, entry.column_parts, entry.column_sums, entry.column_moments, 0),
            fold(matrices, entry.rows, row_moments, entry.row_factors, 1),
        ];
        folds.into_iter().filter(|fold| fold.lines > 0)
    }
}

/// The dispatches of `fold` in one step: up to two for each buffer that holds pools.
#[derive(Debug, Default)]
pub(super) struct Folds {
    launches: Vec<(wgpu::ComputePipeline, wgpu::BindGroup, u32)>,
    pub bytes: u64,
}

impl Folds {
    pub fn new(
        gpu: &Gpu,
        shared: &SharedBuffers,
        run: &Run<GpuHome>,
        parts: &Parts,
    ) -> Result<Self> {
        // A tensor's first stage comes first, and so does its buffer's.
        let mut stages: Vec<((&wgpu::Buffer, u32), Vec<Fold>)> = Vec::new();
        for (position, part) in parts.iter().enumerate() {
            let pools = part.is_some_and(|of| of.pass == Pass::Update && of.config.pools);
            let Some(placed) = pools.then(|| Placed::of(run, position)).flatten() else { continue };
            for fold in placed.folds(position) {
                let key = (placed.buffer, fold.divides);
                match stages.iter_mut().rfind(|(known, _)| *known == key) {
                    Some((_, folds)) => folds.push(fold),
                    None => stages.push((key, vec![fold])),
                }
            }
        }
        let mut all = Self::default();
        for ((buffer, _), folds) in stages {
            let words = table(folds);
            gpu.check_fits("the table of pooled tensors", size_of_val(&words[..]) as u64)?;
            let table = gpu.constant("fusestep folds", &words)?;
            let ranges = [&shared.control, &table, buffer].map(BufferRange::whole);
            let bindings = gpu.pipelines.bind(&FOLD, &ranges);
            all.launches.push((gpu.pipelines.get(Shader::Fold)?, bindings, words[0]));
            all.bytes += table.size();
        }
        Ok(all)
    }

    pub fn dispatches(&self) -> usize {
        self.launches.len()
    }

    pub fn record(&self, pass: &mut wgpu::ComputePass) {
        for (pipeline, bindings, workgroups) in &self.launches {
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, bindings, &[]);
            dispatch(pass, *workgroups);
        }
    }
}

/// The shader's `folds`.
fn table(mut folds: Vec<Fold>) -> Vec<u32> {
    let workgroups = |fold: &Fold| fold.lines.div_ceil(CONTROL_THREADS / fold.team);
    let mut words = vec![folds.iter().map(workgroups).sum()];
    for (at, fold) in (1 + words[0]..).step_by(size_of::<Fold>() / 4).zip(&mut folds) {
        fold.first_workgroup = words.len() as u32 - 1;
        words.extend(std::iter::repeat_n(at, workgroups(fold) as usize));
    }
    words.extend_from_slice(bytemuck::cast_slice(&folds));
    words
}
