//! Takes matrices through the iteration, several at a time if the scratch memory allows.

use std::sync::Mutex;

use rayon::prelude::*;

#[cfg(feature = "cpu-muon")]
use super::products::multiply;
use crate::cpu::job::{JOB, Job};
use crate::cpu::loops::Tally;
use crate::cpu::numbers::Numbers;
use crate::cpu::store::{CpuHome, cast, cast_mut};
use crate::error::{Error, Result};
use crate::math::number::{HUGE, Number};
use crate::math::simd::LANES;
use crate::model::group::Group;
use crate::model::layout::{Array, Coding};
use crate::optimizer::memory::{self, Memory};
use crate::optimizer::run::Run;
use crate::rules::iteration::{LARGE_SLOTS, SLOT_BYTES, SLOTS};
use crate::rules::muon::Muon;
use crate::step::status::Decision;

#[cfg(not(feature = "cpu-muon"))]
fn multiply(_: &crate::rules::iteration::Product, _: &mut [&mut [f32]; SLOTS]) {
    unreachable!("without the feature, no workspace is made")
}

/// Room for one matrix at a time.
struct Workspace([Memory; SLOTS]);

/// As many as can work at once on the matrices at `positions`, each with room for any of them.
fn workspaces(run: &Run<CpuHome>, positions: &[usize]) -> Result<Vec<Workspace>> {
    if let Some(&position) = positions.first().filter(|_| !cfg!(feature = "cpu-muon")) {
        let problem = "muon on the CPU path needs fusestep's feature `cpu-muon`, which is off";
        return Err(run.description.tensors[position].invalid(problem));
    }
    let shapes = positions.iter().map(|&at| run.description.tensors[at].matrix_shape());
    let bytes: [u64; SLOTS] = std::array::from_fn(|slot| {
        // The update reads whole vectors of the result.
        let len = |[rows, columns]: [usize; 2]| match slot < LARGE_SLOTS {
            true => rows * columns + 2 * LANES,
            false => rows.min(columns).pow(2),
        };
        4 * shapes.clone().map(len).max().unwrap_or(0) as u64
    });
    let total = bytes.iter().sum::<u64>();
    let fit = (SLOT_BYTES.iter().sum::<u64>() / total.max(1)).max(1) as usize;
    let workspace = |_| {
        let slots: Option<Vec<_>> = bytes.into_iter().map(memory::zeroed).collect();
        let slots = slots.and_then(|slots| slots.try_into().ok());
        let what = || format!("{total} bytes of scratch memory for muon");
        slots.map(Workspace).ok_or_else(|| Error::OutOfMemory { what: what() })
    };
    // Without matrices, rayon's threads need not start.
    let threads = if positions.is_empty() { 0 } else { rayon::current_num_threads() };
    (0..fit.min(positions.len()).min(threads)).map(workspace).collect()
}

/// Writes a job's part of the matrix that the iteration starts from, and returns its sum of squares.
/// Twin: `shaders/muon/start.wgsl`.
fn start(run: &Run<CpuHome>, numbers: &Numbers, job: &Job, values: &mut [f32]) -> f64 {
    let [grads, momentum] = [Array::Grads, Array::State(0)].map(|array| {
        let Coding::Float(format) = run.description.coding(job.part.position, array) else {
            unreachable!("muon has no 8-bit state")
        };
        format.decoded(job.arrays[array])
    });
    let limit = numbers.grad_limit.min(HUGE as f32);
    for ((value, &grad), &momentum) in values.iter_mut().zip(&*grads).zip(&*momentum) {
        let scaled = (grad * numbers.grad_prescale * numbers.grad_scale).within(limit);
        *value = if grad.is_finite() { Muon::start(&numbers.step, scaled, momentum) } else { 0.0 };
    }
    // Separate sums let the compiler use vectors. In f64, no square overflows or vanishes.
    let mut sums = [0.0; LANES];
    let (vectors, rest) = values.as_chunks::<LANES>();
    let mut add = |values: &[f32]| {
        sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum += f64::from(value).powi(2));
    };
    vectors.iter().for_each(|vector| add(vector));
    add(rest);
    sums.iter().sum()
}

impl Workspace {
    /// The direction of the matrix whose jobs these are, followed by some values of no meaning.
    fn direction(&mut self, run: &Run<CpuHome>, decision: &Decision, jobs: &[Job]) -> &[f32] {
        let (description, position) = (&run.description, jobs[0].part.position);
        let (tensor, record) = (&description.tensors[position], &run.records[position]);
        let (group, shape) = (description.group_of(tensor), tensor.matrix_shape());
        let iteration = group.rule.spec().iteration.expect("the tensor's rule iterates");
        let numbers =
            Numbers::new(group, &description.options, decision, 1.0, record.home.counters);
        let mut slots = self.0.each_mut().map(|memory| cast_mut::<f32>(memory));

        let x = &mut slots[0][..shape[0] * shape[1]];
        let parts = x.par_chunks_mut(JOB).zip(jobs);
        let sums: Vec<_> = parts.map(|(values, job)| start(run, &numbers, job, values)).collect();
        let norm = sums.iter().sum::<f64>().sqrt().max(iteration.eps);
        let factor = if norm > 0.0 { iteration.start_factor(shape) / norm } else { 0.0 };
        x.par_chunks_mut(JOB).for_each(|values| {
            values.iter_mut().for_each(|value| *value = (f64::from(*value) * factor) as f32);
        });
        let (products, last_slot) = iteration.products(shape);
        products.iter().for_each(|product| multiply(product, &mut slots));
        cast(&self.0[last_slot])
    }
}

/// The matrices that a step iterates, with the memory for that.
pub(in crate::cpu) struct Matrices {
    positions: Vec<usize>,
    workspaces: Vec<Workspace>,
}

impl Matrices {
    /// `jobs` are those of whole tensors.
    pub fn new(run: &Run<CpuHome>, jobs: &[Job]) -> Result<Self> {
        let iterates = |group: &Group| group.rule.needs_matrices();
        let mut positions = Vec::new();
        if run.description.groups.iter().flatten().any(iterates) {
            let trained = jobs.iter().filter(|job| job.part.trains && job.len > 0);
            let matrices =
                trained.filter(|job| iterates(run.description.live_group(job.part.group)));
            positions.extend(matrices.map(|job| job.part.position));
        }
        Ok(Self { workspaces: workspaces(run, &positions)?, positions })
    }

    /// Takes each matrix's jobs out of `jobs`, and calls `update` with them and its direction.
    /// Returns what those calls do.
    pub fn update<'a>(
        self,
        run: &Run<CpuHome>,
        decision: &Decision,
        jobs: &mut Vec<Job<'a>>,
        update: impl Fn(&mut [Job<'a>], &[f32]) -> Vec<(usize, Tally)> + Sync,
    ) -> Vec<(usize, Tally)> {
        if self.positions.is_empty() {
            return Vec::new();
        }
        let is_matrix =
            |job: &mut Job| job.len > 0 && self.positions.binary_search(&job.part.position).is_ok();
        let mut jobs: Vec<_> = jobs.extract_if(.., is_matrix).collect();
        let waiting = Mutex::new(jobs.chunk_by_mut(|a, b| a.part.position == b.part.position));
        let work = |mut workspace: Workspace| {
            let next = || waiting.lock().expect("taking a matrix cannot panic").next();
            let step = |jobs: &mut [Job<'a>]| {
                let direction = workspace.direction(run, decision, jobs);
                update(jobs, direction)
            };
            std::iter::from_fn(next).flat_map(step).collect::<Vec<_>>()
        };
        self.workspaces.into_par_iter().with_max_len(1).flat_map_iter(work).collect()
    }
}
