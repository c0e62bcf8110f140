//! A step on the CPU: measure, decide, update.

use std::ops::Range;

use fearless_simd::Level;
use rustc_hash::FxHashMap;

use super::backend::OnCpu;
use super::job::{Job, complete, each_batch, whole_tensors};
use super::lent::Lent;
use super::loops::Tally;
use super::measure;
use super::muon::matrices::Matrices;
use super::neighbours::neighbours;
use super::numbers::{Numbers, prepare};
use super::reductions::Reductions;
use super::store::CpuHome;
use super::updater::{Scratch, Updater};
use crate::error::Result;
use crate::math::noise::noise_key;
use crate::math::simd::LANES;
use crate::model::description::Description;
use crate::model::layout::Array;
use crate::model::tensor::Storage;
use crate::optimizer::engine::Engine;
use crate::optimizer::run::{Record, Run};
use crate::step::statistics::Counters;
use crate::step::status::{Decision, saturate};
use crate::step::totals::Totals;

/// Marks the tensors that train, and empties the jobs of those that the step leaves alone. Returns
/// the positions of the former, job by job.
fn assign_parts(run: &Run<CpuHome>, jobs: &mut [Job]) -> Result<Vec<Range<usize>>> {
    let (description, mut trained) = (&run.description, Vec::with_capacity(jobs.len()));
    for job in jobs {
        let (tensor, record) =
            (&description.tensors[job.part.position], &run.records[job.part.position]);
        let reaches_grads =
            tensor.storage == Storage::Owned || matches!(job.part.lent, Some([_, true]));
        job.part.trains = reaches_grads && !record.settings.frozen;
        if job.part.trains || description.options.ema_decay.is_some() {
            job.check_reaches_weights(tensor)?;
        } else if !description.options.zero_grads {
            job.len = 0;
        }
        if job.part.trains {
            match job.part.mask {
                Some(mask) => description.check_mask(tensor, mask.len() as u64)?,
                None => record.check_unmasked(tensor)?,
            }
            trained.push(job.part.positions());
        }
    }
    Ok(trained)
}

/// Each tensor is summed by itself and added in order, so the norm does not depend on which share jobs.
fn measure(level: Level, description: &Description, loss_scale: f32, jobs: &mut [Job]) -> Totals {
    let sums = each_batch(jobs, |batch| {
        let (mut runs, mut sums) = (Vec::new(), Vec::new());
        for job in batch {
            let (format, grads) = (
                description.live_group(job.part.group).precision.grads,
                &*job.arrays[Array::Grads],
            );
            let mut add =
                |runs: &[_]| sums.push(measure::totals(level, format, loss_scale, grads, runs));
            if job.part.tensors == 1 {
                job.find_runs(level, &mut runs);
                add(&runs);
                continue;
            }
            let mut run = 0..0;
            for tensor in &description.tensors[job.part.positions()] {
                run = run.end..run.end + tensor.elements() as usize;
                add(std::slice::from_ref(&run));
            }
        }
        sums
    });
    sums.into_iter().flatten().sum()
}

/// By position, with a vector's worth of the first rates again, so that any vector's are one slice.
fn repeated_column_rates(run: &Run<CpuHome>) -> FxHashMap<usize, Vec<f32>> {
    let repeat = |rates: &[f32]| rates.iter().copied().cycle().take(rates.len() + LANES).collect();
    let rates = run.records.iter().map(|record| &record.settings.column_rates).enumerate();
    rates.filter_map(|(position, rates)| Some((position, repeat(rates.as_ref()?)))).collect()
}

/// `column_rates` gives those of the tensor at a position, and is empty without any. Returns the
/// tallies that are not empty, with their tensors' positions.
fn update<'a>(
    level: Level,
    run: &Run<CpuHome>,
    decision: &Decision,
    applied_steps: u32,
    column_rates: impl Fn(usize) -> &'a [f32] + Sync,
    jobs: &mut [Job],
    reductions: &Reductions,
) -> Vec<(usize, Tally)> {
    let options = &run.description.options;
    let tallies = each_batch(jobs, |batch| {
        let (mut scratch, mut tallies) = (Scratch::default(), Vec::new());
        // Neighbours mostly share a group and a count, and so the costly bias corrections.
        let mut last: Option<(_, Updater)> = None;
        for job in batch {
            let Some(reduced) = reductions.of(job.part.position) else { continue };
            let Record { name_hash, settings, home, .. } = &run.records[job.part.position];
            let (counters, rates) =
                (Counters { norms: None, ..home.counters }, column_rates(job.part.position));
            let has_rates = !rates.is_empty();
            let is_pooled = reduced.moments.is_some();
            let kind = (job.part.group, counters, settings.lr_scale, has_rates, is_pooled);
            last.take_if(|(last, _)| *last != kind);
            let (_, updater) = last.get_or_insert_with(|| {
                let group = run.description.live_group(job.part.group);
                let numbers = Numbers::new(group, options, decision, settings.lr_scale, counters);
                (kind, Updater::new(level, group, options, has_rates, numbers, reduced))
            });
            let numbers = &mut updater.task.numbers;
            numbers.noise_key =
                noise_key(options.seed, *name_hash, counters.step.saturating_add(1));
            numbers.average_key = noise_key(!options.seed, *name_hash, applied_steps);
            numbers.column_rates = rates;
            let tally = updater.update(job, reduced, &mut scratch);
            if tally != Tally::default() {
                tallies.push((job.part.position, tally));
            }
        }
        tallies
    });
    tallies.concat()
}

impl OnCpu {
    pub(super) fn step_lent(&mut self, run: &mut Run<CpuHome>, lent: Vec<Lent>) -> Result<()> {
        let shared = |(positions, len)| Job::whole(&run.description, positions, len);
        let mut jobs = match lent.is_empty() {
            true => neighbours(run, &self.store).map(shared).collect(),
            false => whole_tensors(&run.description, lent)?,
        };
        let trained = assign_parts(run, &mut jobs)?;
        let matrices = Matrices::new(run, &jobs)?;
        // Tensors that share a job have state already.
        self.provide_state(run, trained.iter().map(|positions| positions.start))?;
        let mut jobs = complete(jobs, run, &mut self.store);

        let (description, options) = (&run.description, run.description.options);
        let totals = match options.measures() {
            true => measure(self.level, description, self.status.loss_scale, &mut jobs),
            false => Totals::default(),
        };
        let decision = self.status.decide(&options, description.first_group().rule.lr(), totals);
        if decision.skip {
            if options.zero_grads {
                each_batch(&mut jobs, |batch| batch.for_each(|job| job.zero_grads(0..job.len)));
            }
            return Ok(());
        }
        let (level, applied_steps) = (self.level, self.status.applied_steps);
        let mut tallies = matrices.update(run, &decision, &mut jobs, |jobs, direction| {
            update(
                level,
                run,
                &decision,
                applied_steps,
                |_| direction,
                jobs,
                &Reductions::default(),
            )
        });
        let rates = repeated_column_rates(run);
        let rates = |position| rates.get(&position).map_or(&[][..], Vec::as_slice);
        let pass = |jobs: &mut [Job], reductions: &Reductions| {
            update(level, run, &decision, applied_steps, rates, jobs, reductions)
        };
        let reductions = Reductions::find(level, run, &decision, &mut jobs, pass);
        tallies.extend(pass(&mut jobs, &reductions));
        self.status.non_finite = saturate(tallies.iter().map(|(_, tally)| tally.non_finite).sum());
        count_step(run, &decision, &trained);
        if options.statistics {
            keep_norms(run, &trained, &tallies);
        }
        Ok(())
    }
}

fn count_step(run: &mut Run<CpuHome>, decision: &Decision, trained: &[Range<usize>]) {
    for positions in trained {
        let rule = &run.description.group_of(&run.description.tensors[positions.start]).rule;
        let records = &mut run.records[positions.clone()];
        let mut counters = records[0].home.counters;
        if !rule.declaration().running().is_empty() {
            (_, counters.running) = prepare(rule, decision, records[0].settings.lr_scale, counters);
        }
        counters.step = counters.step.saturating_add(1);
        records.iter_mut().for_each(|record| record.home.counters = counters);
    }
}

fn keep_norms(run: &mut Run<CpuHome>, trained: &[Range<usize>], tallies: &[(usize, Tally)]) {
    let mut sums = vec![None; run.records.len()];
    trained.iter().for_each(|positions| sums[positions.clone()].fill(Some(Tally::default())));
    for &(position, tally) in tallies {
        sums[position] = sums[position].map(|sum| sum + tally);
    }
    for (record, sum) in run.records.iter_mut().zip(sums) {
        record.home.counters.norms =
            sum.map(|sum| sum.squares.map(|squares| squares.sqrt() as f32));
    }
}
