//! A step on the CPU: measure, decide, update.

use rustc_hash::FxHashMap;

use super::job::{Job, each_batch, list_jobs};
use super::prefetch::Streams;
use super::staged::Scratch;
use super::sweep::{Constants, Sweeps};
use super::tile::{Route, TILE, tiles};
use super::{Lent, OnCpu, measure};
use crate::control::{Decision, Totals, saturate};
use crate::formats::noise::noise_key;
use crate::optimizer::Setup;
use crate::{Float, Group, Precision, Result, StepOptions};

/// How to update a job.
pub(super) struct Task<'a, T> {
    pub precision: Precision,
    pub route: Route,
    pub sweeps: Sweeps<T>,
    pub constants: Constants<T>,
    pub grad_prescale: T,
    pub grad_limit: T,
    pub average_share: T,
    pub zeroes_grads: bool,
    pub noise_key: u32,
    /// Repeated so that a tile's factors are one slice wherever it starts.
    pub column_rates: Option<&'a [T]>,
}

impl<T: Float> Task<'_, T> {
    /// Leaves out what differs from tensor to tensor.
    fn new(group: &Group, count: u32, options: &StepOptions, decision: &Decision) -> Self {
        let spec = group.rule.spec();
        let sign = if spec.maximize { -1.0 } else { 1.0 };
        Self {
            precision: group.precision,
            route: Route::new(group.precision, spec.keeps != [false; 3], options),
            sweeps: Sweeps::of(&group.rule),
            constants: Constants {
                step: spec.step(count),
                lr: T::of(spec.lr * decision.lr_factor),
                grad_scale: T::of(sign * decision.grad_scale),
                dense: false,
            },
            grad_prescale: T::of(decision.grad_prescale),
            grad_limit: T::of(options.grad_limit()),
            average_share: T::of(options.average_share()),
            zeroes_grads: options.zero_grads,
            noise_key: 0,
            column_rates: None,
        }
    }
}

fn repeated_column_rates<T: Float>(setup: &Setup) -> FxHashMap<usize, Vec<T>> {
    let repeat = |rates: &[f32]| {
        rates.iter().cycle().take(rates.len() + TILE).map(|&rate| rate.into()).collect()
    };
    let rates = setup.column_rates.iter().enumerate();
    rates.filter_map(|(tensor, rates)| Some((tensor, repeat(rates.as_ref()?)))).collect()
}

impl<T: Float> OnCpu<T> {
    pub(super) fn run(&mut self, setup: &Setup, lent: Vec<Lent>) -> Result<()> {
        let (groups, options) = (&setup.description.groups, &setup.description.options);
        let mut jobs = list_jobs(setup, &mut self.store, &self.records, &self.masks, lent)?;

        let mut totals = Totals::default();
        if options.measures() {
            let sums = each_batch(&mut jobs, |batch| {
                let mut runs = Vec::new();
                let measure = |job: &mut Job| {
                    job.find_runs(&mut runs);
                    measure::totals::<T>(groups[job.part.group].precision.grads, job, &runs)
                };
                batch.map(measure).sum::<Totals>()
            });
            totals = sums.into_iter().sum();
        }
        let decision = self.status.decide(options, groups[0].rule.lr(), totals);
        if decision.skip && !options.zero_grads {
            return Ok(());
        }
        for (record, job) in self.records.iter_mut().zip(&jobs).filter(|_| !decision.skip) {
            record.averaged = true;
            record.count = record.count.saturating_add(job.part.has_grads.into());
        }

        let (records, column_rates) = (&self.records, repeated_column_rates::<T>(setup));
        let non_finite = each_batch(&mut jobs, |batch| {
            let (mut scratch, mut runs, mut non_finite) = (None, Vec::new(), 0);
            // Neighbours mostly share a group and a count, and so the costly bias corrections.
            let mut last: Option<(usize, Task<T>)> = None;
            for job in batch {
                let (group, record) = (job.part.group, &records[job.part.tensor]);
                last.take_if(|(last, task)| {
                    (*last, task.constants.step.count) != (group, record.count)
                });
                let new_task =
                    || (group, Task::new(&groups[group], record.count, options, &decision));
                let task = &mut last.get_or_insert_with(new_task).1;
                job.find_runs(&mut runs);
                task.constants.dense = runs.len() == 1 && matches!(task.route, Route::Wide);
                task.noise_key = noise_key(options.seed, record.name_hash, record.count);
                task.column_rates = column_rates.get(&job.part.tensor).map(Vec::as_slice);

                let streams = Streams::new(job, &runs);
                for (index, run) in runs.iter().cloned().enumerate() {
                    streams.fetch_run(&runs, index);
                    match decision.skip {
                        true => job.zero_grads(run),
                        false => non_finite += task.update(job, run, &mut scratch) as u64,
                    }
                }
                if job.part.seeds_average && !decision.skip {
                    let scratch = scratch.get_or_insert_with(Scratch::new);
                    tiles(0..job.len).for_each(|tile| scratch.seed_average(task, job, tile));
                }
            }
            non_finite
        });
        self.status.non_finite = saturate(totals.non_finite + non_finite.into_iter().sum::<u64>());
        Ok(())
    }
}
