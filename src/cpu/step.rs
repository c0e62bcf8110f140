//! Cuts a step into jobs of similar size and runs them on rayon's threads.

use std::ops::Range;

use rayon::prelude::*;

use super::store::{View, bytes_of};
use super::sweep::{Constants, Sweeps};
use super::tile::{Scratch, TILE};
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
    pub sweeps: Sweeps<T>,
    pub constants: Constants<T>,
    pub noise_key: u32,
    pub average_share: T,
    pub row_len: usize,
    mask: Option<&'a [u32]>,
    /// Repeated so that a tile's factors are one slice wherever it starts.
    pub column_rates: Option<Vec<T>>,
    has_grads: bool,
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
    /// The runs of visible elements, counted from the job's start.
    pub fn visible(&self, start: usize, len: usize) -> impl Iterator<Item = Range<usize>> {
        // Without a mask, the job is one visible row.
        let (flags, row_len, skipped) = match self.mask {
            Some(mask) => (
                &mask[start / self.row_len..(start + len).div_ceil(self.row_len)],
                self.row_len,
                start % self.row_len,
            ),
            None => (&[1][..], len, 0),
        };
        let mut row = 0;
        std::iter::from_fn(move || {
            let first = row + flags[row..].iter().position(|&flag| flag != 0)?;
            row = first + flags[first..].iter().take_while(|&&flag| flag != 0).count();
            Some((first * row_len).saturating_sub(skipped)..(row * row_len - skipped).min(len))
        })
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
    pub(super) fn run<'a>(
        &mut self,
        setup: &Setup,
        lent: impl IntoIterator<Item = Lent<'a>>,
    ) -> Result<()> {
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
            let (_, sweeps, layout) = &groups[tensor.group.0];
            if has_grads || needs_average {
                cut::<T>(id.0, tensor.elements(), layout, view, &mut jobs);
            }
            let repeat = |rates: &Vec<f32>| {
                rates.iter().cycle().take(rates.len() + TILE).map(|&rate| rate.into()).collect()
            };
            tasks.push(Task {
                precision: description.group_of(tensor).precision,
                sweeps: *sweeps,
                constants: Constants::idle(),
                noise_key: 0,
                average_share: T::of(options.average_share()),
                row_len: tensor.row_len() as usize,
                mask,
                column_rates: setup.column_rates[id.0].as_ref().map(repeat),
                has_grads,
                seeds_average: needs_average && (!has_grads || mask.is_some()),
            });
        }

        let mut totals = Totals::default();
        if options.measures() {
            let live = |job: &&Job| tasks[job.tensor].has_grads;
            let sum = |batch: &mut [Job]| {
                batch
                    .iter()
                    .filter(live)
                    .map(|job| measure::totals(&tasks[job.tensor], job))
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
                grad_prescale: T::of(decision.grad_prescale),
                grad_scale: T::of(if spec.maximize {
                    -decision.grad_scale
                } else {
                    decision.grad_scale
                }),
                grad_limit: T::of(options.grad_limit()),
            };
            task.noise_key = noise_key(options.seed, record.name_hash, record.count);
        }

        let update = |batch: &mut [Job]| {
            let mut scratch = Scratch::new();
            let mut non_finite = 0;
            for job in batch {
                let task = &tasks[job.tensor];
                for run in task.visible(job.start, job.len).filter(|_| task.has_grads) {
                    for tile in tiles(run) {
                        if !decision.skip {
                            non_finite += u64::from(scratch.update(task, job, tile.clone()));
                        }
                        if options.zero_grads {
                            let size = job.view[Array::Grads].len() / job.len;
                            job.view[Array::Grads][tile.start * size..tile.end * size].fill(0);
                        }
                    }
                }
                if task.seeds_average && !decision.skip {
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

fn tiles(run: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let end = run.end;
    run.step_by(TILE).map(move |start| start..end.min(start + TILE))
}
