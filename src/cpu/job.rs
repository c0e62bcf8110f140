//! Cuts tensors into jobs of similar size, and runs batches of them on rayon's threads.

use std::ops::Range;

use rayon::prelude::*;

use super::lent::Lent;
use super::store::{CpuHome, Store};
use crate::error::{Error, Result};
use crate::model::description::Description;
use crate::model::group::GroupId;
use crate::model::layout::{Array, PerArray};
use crate::model::tensor::Tensor;
use crate::optimizer::run::Run;

/// Elements in a job. It does not depend on the thread count, so neither does the norm.
pub(super) const JOB: usize = 1 << 16;
/// What starting a job costs, in elements.
const JOB_OVERHEAD: usize = 128;

/// A run of one tensor's elements, or all those of some small [neighbours](super::neighbours).
#[derive(Default)]
pub(super) struct Job<'a> {
    pub part: Part<'a>,
    /// The first element's position in the tensor.
    pub start: usize,
    pub len: usize,
    /// The bytes of its elements in each array. Those that the tensor lacks are empty.
    pub arrays: PerArray<&'a mut [u8]>,
}

/// A tensor's part in the step.
#[derive(Clone, Copy, Default)]
pub(super) struct Part<'a> {
    pub position: usize,
    /// How many tensors from that position on share the job.
    pub tensors: usize,
    pub group: GroupId,
    pub row_len: usize,
    pub mask: Option<&'a [u32]>,
    /// Whether the rule updates it.
    pub trains: bool,
    /// If the caller listed the tensor: whether its weights and gradients were lent.
    pub lent: Option<[bool; 2]>,
}

impl Part<'_> {
    pub fn positions(&self) -> Range<usize> {
        self.position..self.position + self.tensors
    }
}

impl Job<'_> {
    /// For the whole tensors at `positions`, which have `len` elements. It has no arrays yet.
    pub fn whole(description: &Description, positions: Range<usize>, len: usize) -> Self {
        let tensor = &description.tensors[positions.start];
        let part = Part {
            position: positions.start,
            tensors: positions.len(),
            group: tensor.group,
            row_len: tensor.row_len() as usize,
            ..Part::default()
        };
        Self { part, len, ..Self::default() }
    }

    pub fn zero_grads(&mut self, run: Range<usize>) {
        let size = self.arrays[Array::Grads].len() / self.len;
        self.arrays[Array::Grads][run.start * size..run.end * size].fill(0);
    }

    pub fn zero_grads_in(&mut self, runs: &[Range<usize>]) {
        runs.iter().for_each(|run| self.zero_grads(run.clone()));
    }

    /// For a call that needs the tensor's weights.
    pub fn check_reaches_weights(&self, tensor: &Tensor) -> Result<()> {
        match (Array::Weights.is_borrowed(tensor.storage) && self.len > 0, self.part.lent) {
            (false, _) | (_, Some([true, _])) => Ok(()),
            _ => Err(tensor.weights_missing()),
        }
    }
}

/// One job for each whole tensor, in order, with only what the caller has lent. With many small
/// tensors this list is a good part of a step's time, so [`complete`] works on it in place.
pub(super) fn whole_tensors<'a>(
    description: &Description,
    lent: Vec<Lent<'a>>,
) -> Result<Vec<Job<'a>>> {
    let whole = |(at, tensor): (usize, &Tensor)| {
        Job::whole(description, at..at + 1, tensor.elements() as usize)
    };
    let mut jobs: Vec<_> = description.tensors.iter().enumerate().map(whole).collect();
    for lent in lent {
        let position = lent.check(description)?;
        let Job { part, arrays, .. } = &mut jobs[position];
        if part.lent.replace(lent.arrays.each_ref().map(Option::is_some)).is_some() {
            return Err(Error::DuplicateTensor {
                tensor: description.tensors[position].name.clone(),
            });
        }
        part.mask = lent.mask;
        for (array, lent) in Array::LENDABLE.into_iter().zip(lent.arrays) {
            arrays[array] = lent.map(|(_, bytes)| bytes).unwrap_or_default();
        }
    }
    Ok(jobs)
}

/// Adds the arrays and masks that the optimizer holds, and cuts up the large tensors.
pub(super) fn complete<'a>(
    mut jobs: Vec<Job<'a>>,
    run: &'a Run<CpuHome>,
    store: &'a mut Store,
) -> Vec<Job<'a>> {
    // For the first position of each job, the job's place in the list and how many tensors it has.
    let mut places = vec![(0_u32, 0_u32); run.records.len()];
    for (place, job) in (0..).zip(&jobs) {
        places[job.part.position] = (place, job.part.tensors as u32);
    }
    store.hand_out(
        |position| places[position].1 as usize,
        |position, array, bytes| jobs[places[position].0 as usize].arrays[array] = bytes,
    );
    for place in 0..jobs.len() {
        let Job { part, len, arrays, .. } = &mut jobs[place];
        let (tensor, record) =
            (&run.description.tensors[part.position], &run.records[part.position]);
        part.mask = part.mask.or(record.home.mask.as_deref()).filter(|_| part.trains);
        if *len <= JOB {
            continue;
        }
        let (part, elements, mut rest) = (*part, std::mem::take(len), std::mem::take(arrays));
        let layout = run.description.layout(tensor);
        jobs.extend((0..elements).step_by(JOB).map(|start| {
            let len = JOB.min(elements - start);
            let cut = |array| {
                rest[array]
                    .split_off_mut(..layout.bytes(array, len as u64) as usize)
                    .unwrap_or_default()
            };
            Job { part, start, len, arrays: PerArray::from_fn(cut) }
        }));
    }
    jobs
}

/// Maps each batch of jobs, on several threads if there are several batches.
pub(super) fn each_batch<'a, R: Send>(
    jobs: &mut [Job<'a>],
    work: impl Fn(&mut dyn Iterator<Item = &mut Job<'a>>) -> R + Sync,
) -> Vec<R> {
    let mut cost = 0;
    let mut batches: Vec<_> = jobs
        .split_inclusive_mut(|job| {
            cost += job.len + JOB_OVERHEAD;
            let full = cost >= JOB;
            cost *= usize::from(!full);
            full
        })
        .collect();
    let work = |batch: &mut &mut [Job<'a>]| work(&mut batch.iter_mut().filter(|job| job.len > 0));
    match &mut batches[..] {
        [only] => vec![work(only)],
        // Short leaves let an idle thread take over the end of another's share.
        several => several.par_iter_mut().with_max_len(2).map(work).collect(),
    }
}
