//! Cuts a step into jobs of similar size, and runs batches of them on rayon's threads.

use std::ops::Range;

use rayon::prelude::*;

use super::lent::Lent;
use super::store::{Store, View, bytes_of};
use crate::error::{Error, Result};
use crate::math::number::Float;
use crate::model::description::{Storage, TensorId};
use crate::model::layout::Array;
use crate::optimizer::engine::Setup;

/// Elements in a job. It does not depend on the thread count, so neither does the norm.
const JOB: usize = 1 << 16;
/// What starting a job costs, in elements.
const JOB_OVERHEAD: usize = 128;

/// A run of one tensor's elements.
#[derive(Default)]
pub(super) struct Job<'a> {
    pub part: Part<'a>,
    /// The first element's position in the tensor.
    pub start: usize,
    pub len: usize,
    pub view: View<'a>,
}

/// A tensor's part in the step.
#[derive(Clone, Copy, Default)]
pub(super) struct Part<'a> {
    pub tensor: usize,
    pub group: usize,
    pub row_len: usize,
    pub mask: Option<&'a [u32]>,
    pub has_grads: bool,
    /// If the caller listed the tensor: whether its weights and gradients were lent.
    lent: Option<[bool; 2]>,
}

impl Job<'_> {
    pub fn zero_grads(&mut self, run: Range<usize>) {
        let size = self.view[Array::Grads].len() / self.len;
        self.view[Array::Grads][run.start * size..run.end * size].fill(0);
    }

    pub fn zero_grads_in(&mut self, runs: &[Range<usize>]) {
        runs.iter().for_each(|run| self.zero_grads(run.clone()));
    }
}

/// Checks the step and lists its jobs: first one for each tensor in order, which may be empty,
/// and then the rest of the large tensors. With many small tensors this list is a good part of
/// the step's time, so it is the only one built.
pub(super) fn list_jobs<'a, 'lent: 'a, T: Float>(
    setup: &Setup,
    store: &'a mut Store<T>,
    masks: &'a [Option<Vec<u32>>],
    lent: Vec<Lent<'lent>>,
) -> Result<Vec<Job<'a>>> {
    let description = &setup.description;
    let mut jobs = Vec::new();
    jobs.resize_with(masks.len(), Job::default);
    store.hand_out(|id, array, bytes| jobs[id.0].view[array] = bytes);
    for lent in lent {
        lent.check(description)?;
        let Job { part, view, .. } = &mut jobs[lent.tensor.0];
        if part.lent.replace(lent.arrays.each_ref().map(Option::is_some)).is_some() {
            return Err(Error::DuplicateTensor {
                tensor: description.tensors[lent.tensor.0].name.clone(),
            });
        }
        part.mask = lent.mask;
        for (array, lent) in Lent::ARRAYS.into_iter().zip(lent.arrays) {
            if let Some((_, bytes)) = lent {
                view[array] = bytes;
            }
        }
    }

    for (index, tensor) in description.tensors.iter().enumerate() {
        let Job { part, len, view, .. } = &mut jobs[index];
        let [lent_weights, lent_grads] = part.lent.unwrap_or_default();
        let has_grads = !setup.frozen[index] && (tensor.storage == Storage::Owned || lent_grads);
        let needs_weights = has_grads || description.options.ema_decay.is_some();
        if !needs_weights && !description.options.zero_grads {
            continue;
        }
        if needs_weights && tensor.storage.borrows(Array::Weights) && !lent_weights {
            return Err(tensor.weights_missing());
        }
        let mask = part.mask.or(masks[index].as_deref()).filter(|_| has_grads);
        if let Some(mask) = mask {
            description.check_mask(TensorId(index), mask.len() as u64)?;
        }
        let (group, row_len) = (tensor.group.0, tensor.row_len() as usize);
        *part = Part { tensor: index, group, row_len, mask, has_grads, ..*part };
        let elements = tensor.elements() as usize;
        if elements <= JOB {
            *len = elements;
            continue;
        }
        let (part, mut rest, layout) = (*part, std::mem::take(view), description.layout(tensor));
        jobs.extend((0..elements).step_by(JOB).map(|start| {
            let len = JOB.min(elements - start);
            let view = View::from_fn(|array| {
                let bytes = layout[array].map_or(0, |coding| bytes_of::<T>(coding, len as u64));
                rest[array].split_off_mut(..bytes as usize).unwrap_or_default()
            });
            Job { part, start, len, view }
        }));
    }
    Ok(jobs)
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
