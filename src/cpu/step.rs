//! Cuts a step into jobs of similar size and runs them on rayon's threads.

use std::ops::Range;

use rayon::prelude::*;

use super::prefetch::Streams;
use super::staged::Scratch;
use super::store::{View, bytes_of};
use super::sweep::{Constants, Sweeps};
use super::tile::{Route, TILE, tiles};
use super::{Lent, OnCpu, measure};
use crate::control::{Totals, saturate};
use crate::formats::noise::noise_key;
use crate::layout::{Array, Layout};
use crate::optimizer::Setup;
use crate::rules::Step;
use crate::{Error, Float, Precision, Result, Storage};

/// Elements in a job. It does not depend on the thread count, so neither does the norm.
const JOB: u64 = 1 << 16;
/// What starting a job costs, in elements.
const JOB_OVERHEAD: usize = 128;

/// What all jobs of one tensor share.
pub(super) struct Task<'a, T> {
    pub precision: Precision,
    pub route: Route,
    pub sweeps: &'a Sweeps<T>,
    pub constants: Constants<T>,
    pub grad_prescale: T,
    pub grad_limit: T,
    pub noise_key: u32,
    pub average_share: T,
    pub row_len: usize,
    pub mask: Option<&'a [u32]>,
    /// Repeated so that a tile's factors are one slice wherever it starts.
    pub column_rates: Option<Vec<T>>,
    pub has_grads: bool,
    zeroes_grads: bool,
    seeds_average: bool,
}

/// A run of one tensor's elements.
pub(super) struct Job<'a> {
    tensor: usize,
    /// The first element's position in the tensor.
    pub start: usize,
    pub len: usize,
    pub view: View<'a>,
}

impl<T> Task<'_, T> {
    pub fn zero_grads(&self, job: &mut Job, run: Range<usize>) {
        if self.zeroes_grads {
            let size = job.view[Array::Grads].len() / job.len;
            job.view[Array::Grads][run.start * size..run.end * size].fill(0);
        }
    }
}

/// Maps each batch of jobs, on several threads if there are several batches.
fn each_batch<'a, R: Send>(
    jobs: &mut [Job<'a>],
    work: impl Fn(&mut [Job<'a>]) -> R + Sync,
) -> Vec<R> {
    let mut cost = 0;
    let mut batches: Vec<_> = jobs
        .split_inclusive_mut(|job| {
            cost += job.len + JOB_OVERHEAD;
            let full = cost >= JOB as usize;
            cost *= usize::from(!full);
            full
        })
        .collect();
    match &mut batches[..] {
        [only] => vec![work(only)],
        // Short leaves let an idle thread take over the end of another's share.
        several => several.par_iter_mut().with_max_len(2).map(|batch| work(batch)).collect(),
    }
}

fn cut<'a, T>(
    tensor: usize,
    elements: u64,
    layout: &Layout,
    mut rest: View<'a>,
    jobs: &mut Vec<Job<'a>>,
) {
    let mut start = 0;
    while elements - start > JOB {
        let view = View::from_fn(|array| {
            let bytes = layout[array].map_or(0, |coding| bytes_of::<T>(coding, JOB));
            rest[array].split_off_mut(..bytes as usize).unwrap_or_default()
        });
        jobs.push(Job { tensor, start: start as usize, len: JOB as usize, view });
        start += JOB;
    }
    if elements > 0 {
        jobs.push(Job {
            tensor,
            start: start as usize,
            len: (elements - start) as usize,
            view: rest,
        });
    }
}

impl<T: Float> OnCpu<T> {
    pub(super) fn run(&mut self, setup: &Setup, lent: Vec<Lent>) -> Result<()> {
        let description = &setup.description;
        let options = &description.options;
        let mut views = self.store.views();
        let mut masks: Vec<_> = self.masks.iter().map(Option::as_deref).collect();
        // For listed tensors: whether weights and gradients were lent.
        let mut given = vec![None; views.len()];
        for lent in lent {
            lent.check(description)?;
            let index = lent.tensor.0;
            if given[index].replace(lent.arrays.each_ref().map(Option::is_some)).is_some() {
                return Err(Error::DuplicateTensor {
                    tensor: description.tensors[index].name.clone(),
                });
            }
            for (array, (_, bytes)) in Lent::ARRAYS
                .into_iter()
                .zip(lent.arrays)
                .filter_map(|(array, lent)| Some((array, lent?)))
            {
                views[index][array] = bytes;
            }
            masks[index] = lent.mask.or(masks[index]);
        }

        let groups: Vec<_> = description
            .groups
            .iter()
            .map(|group| {
                (group.rule.spec(), Sweeps::<T>::of(&group.rule), description.group_layout(group))
            })
            .collect();
        let (mut tasks, mut jobs) =
            (Vec::with_capacity(views.len()), Vec::with_capacity(views.len()));
        for ((id, tensor), view) in description.tensors().zip(views) {
            let [lent_weights, lent_grads] = given[id.0].unwrap_or_default();
            let has_grads = !setup.frozen[id.0] && (tensor.storage == Storage::Owned || lent_grads);
            let mask = masks[id.0].filter(|_| has_grads);
            let needs_average = options.ema_decay.is_some() && !self.records[id.0].averaged;
            if (has_grads || needs_average)
                && tensor.storage.borrows(Array::Weights)
                && !lent_weights
            {
                return Err(tensor.weights_missing());
            }
            if let Some(mask) = mask {
                description.check_mask(id, mask.len() as u64)?;
            }
            let (spec, sweeps, layout) = &groups[tensor.group.0];
            let precision = description.group_of(tensor).precision;
            if has_grads || needs_average {
                cut::<T>(id.0, tensor.elements(), layout, view, &mut jobs);
            }
            let repeat = |rates: &Vec<f32>| {
                rates.iter().cycle().take(rates.len() + TILE).map(|&rate| rate.into()).collect()
            };
            tasks.push(Task {
                precision,
                route: Route::new(precision, spec.keeps != [false; 3], options),
                sweeps,
                constants: Constants::idle(),
                grad_prescale: T::of(1.0),
                grad_limit: T::of(options.grad_limit()),
                noise_key: 0,
                average_share: T::of(options.average_share()),
                row_len: tensor.row_len() as usize,
                mask,
                column_rates: setup.column_rates[id.0].as_ref().map(repeat),
                has_grads,
                zeroes_grads: options.zero_grads,
                seeds_average: needs_average && (!has_grads || mask.is_some()),
            });
        }

        let mut totals = Totals::default();
        if options.measures() {
            let sum = |batch: &mut [Job]| {
                let mut runs = Vec::new();
                batch
                    .iter()
                    .map(|job| {
                        tasks[job.tensor].find_runs(job, &mut runs);
                        measure::totals::<T>(tasks[job.tensor].precision.grads, job, &runs)
                    })
                    .sum::<Totals>()
            };
            totals = each_batch(&mut jobs, sum).into_iter().sum();
        }
        let decision = self.status.decide(options, description.groups[0].rule.lr(), totals);
        if decision.skip && !options.zero_grads {
            return Ok(());
        }

        // Neighbours mostly share a group and a count, and with them the costly bias corrections.
        let mut last: Option<(usize, Step<T>)> = None;
        for ((task, record), tensor) in
            tasks.iter_mut().zip(&mut self.records).zip(&description.tensors)
        {
            record.averaged |= !decision.skip;
            record.count = record.count.saturating_add((task.has_grads && !decision.skip).into());
            let spec = &groups[tensor.group.0].0;
            last.take_if(|(group, step)| (*group, step.count) != (tensor.group.0, record.count));
            task.constants = Constants {
                step: last.get_or_insert_with(|| (tensor.group.0, spec.step(record.count))).1,
                lr: T::of(spec.lr * decision.lr_factor),
                grad_scale: T::of(if spec.maximize {
                    -decision.grad_scale
                } else {
                    decision.grad_scale
                }),
            };
            task.grad_prescale = T::of(decision.grad_prescale);
            task.noise_key = noise_key(options.seed, record.name_hash, record.count);
        }

        let update = |batch: &mut [Job]| {
            let (mut scratch, mut runs) = (None, Vec::new());
            let mut non_finite = 0;
            for job in batch {
                let task = &tasks[job.tensor];
                task.find_runs(job, &mut runs);
                let streams = Streams::new(job, &runs);
                for (index, run) in runs.iter().cloned().enumerate() {
                    streams.fetch_run(&runs, index);
                    match decision.skip {
                        true => task.zero_grads(job, run),
                        false => non_finite += task.update(job, run, &mut scratch) as u64,
                    }
                }
                if task.seeds_average && !decision.skip {
                    let scratch = scratch.get_or_insert_with(Scratch::new);
                    tiles(0..job.len).for_each(|tile| scratch.seed_average(task, job, tile));
                }
            }
            non_finite
        };
        let non_finite: u64 = each_batch(&mut jobs, update).into_iter().sum();
        self.status.non_finite = saturate(totals.non_finite + non_finite);
        Ok(())
    }
}
