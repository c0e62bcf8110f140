//! A step on the CPU: measure, decide, update.

use rustc_hash::FxHashMap;

use super::backend::OnCpu;
use super::job::{Job, each_batch, list_jobs};
use super::lent::Lent;
use super::task::{Particulars, Task, Updater};
use crate::error::Result;
use crate::math::noise::noise_key;
use crate::math::number::Float;
use crate::math::simd::LANES;
use crate::model::layout::Array;
use crate::optimizer::engine::Setup;
use crate::step::status::saturate;
use crate::step::totals::Totals;

fn repeated_column_rates(setup: &Setup) -> FxHashMap<usize, Vec<f32>> {
    let repeat = |rates: &[f32]| rates.iter().copied().cycle().take(rates.len() + LANES).collect();
    let rates = setup.column_rates.iter().enumerate();
    rates.filter_map(|(tensor, rates)| Some((tensor, repeat(rates.as_ref()?)))).collect()
}

impl<T: Float> OnCpu<T> {
    pub(super) fn run<U: Updater<T>>(&mut self, setup: &Setup, lent: Vec<Lent>) -> Result<()> {
        let (groups, options) = (&setup.description.groups, &setup.description.options);
        let mut jobs = list_jobs(setup, &mut self.store, &self.masks, lent)?;

        let (level, loss_scale) = (self.level, self.status.loss_scale);
        let mut totals = Totals::default();
        if options.measures() {
            let sums = each_batch(&mut jobs, |batch| {
                let mut runs = Vec::new();
                let measure = |job: &mut Job| {
                    job.find_runs(level, &mut runs);
                    U::measure(
                        level,
                        groups[job.part.group].precision.grads,
                        loss_scale,
                        job.view[Array::Grads],
                        &runs,
                    )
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
            record.count = record.count.saturating_add(job.part.has_grads.into());
        }

        let (records, column_rates) = (&self.records, repeated_column_rates(setup));
        let (max_weights, applied_steps) = (&self.max_weights, self.status.applied_steps);
        let non_finite = each_batch(&mut jobs, |batch| {
            let (mut scratch, mut runs, mut non_finite) = (U::Scratch::default(), Vec::new(), 0);
            // Neighbours mostly share a group and a count, and so the costly bias corrections.
            let mut last: Option<(_, U)> = None;
            for job in batch {
                let (group, record) = (&groups[job.part.group], &records[job.part.tensor]);
                let column_rates =
                    column_rates.get(&job.part.tensor).map_or(&[][..], Vec::as_slice);
                let kind = (job.part.group, record.count, !column_rates.is_empty());
                last.take_if(|(last, _)| *last != kind);
                let (_, updater) = last.get_or_insert_with(|| {
                    let task = Task::new(
                        group,
                        max_weights[job.part.group],
                        record.count,
                        options,
                        &decision,
                    );
                    (kind, U::new(level, group, options, task, kind.2))
                });
                job.find_runs(level, &mut runs);
                if decision.skip {
                    job.zero_grads(0..job.len);
                    continue;
                }
                let particulars = Particulars {
                    noise_key: noise_key(options.seed, record.name_hash, record.count),
                    average_key: noise_key(!options.seed, record.name_hash, applied_steps),
                    column_rates,
                };
                non_finite += updater.update(job, &runs, particulars, &mut scratch);
                if options.ema_decay.is_some() || options.zero_grads {
                    job.invert_runs(&mut runs);
                }
                if options.ema_decay.is_some() {
                    updater.move_average(job, &runs, particulars.average_key, &mut scratch);
                }
                if options.zero_grads {
                    job.zero_grads_in(&runs);
                }
            }
            non_finite
        });
        self.status.non_finite = saturate(totals.non_finite + non_finite.into_iter().sum::<u64>());
        Ok(())
    }
}
