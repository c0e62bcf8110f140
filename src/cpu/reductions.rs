//! What some rules must know of a whole tensor before they update it: its pooled moments, and the
//! factor on its rate.

use fearless_simd::Level;
use rayon::prelude::*;

use super::job::Job;
use super::loops::Tally;
use super::numbers::Numbers;
use super::pool::{Pooled, Pooler};
use super::store::{CpuHome, cast_mut};
use crate::model::layout::Array;
use crate::optimizer::run::{Record, Run};
use crate::step::config::Config;
use crate::step::status::Decision;

/// What is known of one tensor.
#[derive(Clone, Copy, Default)]
pub(super) struct Reduced<'a> {
    pub moments: Option<&'a Pooled<'a>>,
    /// Whether this pass only surveys it.
    pub surveys: bool,
    pub rate_factor: Option<f64>,
}

/// Each list goes by position, and is empty if no rule needs it.
#[derive(Default)]
pub(super) struct Reductions<'a> {
    moments: Vec<Option<Pooled<'a>>>,
    /// While surveying, `Some` marks the tensors that take part.
    rate_factors: Vec<Option<f64>>,
    surveys: bool,
}

impl<'a> Reductions<'a> {
    /// `pass` takes the jobs through the rule, and returns their tallies.
    pub fn find(
        level: Level,
        run: &Run<CpuHome>,
        decision: &Decision,
        jobs: &mut [Job<'a>],
        pass: impl FnOnce(&mut [Job<'a>], &Self) -> Vec<(usize, Tally)>,
    ) -> Self {
        let (description, mut found) = (&run.description, Self::default());
        let rules = || description.groups.iter().flatten().map(|group| &group.rule);
        if rules().any(|rule| rule.pooling().is_some()) {
            found.moments = advance_pools(level, run, decision, jobs);
        }
        if !rules().any(|rule| rule.surveys()) {
            return found;
        }
        let tensors = || description.tensors.iter().map(|of| (of, &description.group_of(of).rule));
        found.rate_factors = tensors().map(|(_, rule)| rule.surveys().then_some(1.0)).collect();
        found.surveys = true;
        let mut sums = vec![Tally::default(); run.records.len()];
        for (position, tally) in pass(jobs, &found) {
            sums[position] = sums[position] + tally;
        }
        let options: Vec<_> = description
            .groups
            .iter()
            .map(|group| Some(group.as_ref()?.rule.spec().options))
            .collect();
        let factors = tensors().zip(sums).map(|((tensor, rule), Tally { squares, .. })| {
            let [weights, direction, _] =
                squares.map(|sum| (sum / tensor.elements().max(1) as f64).sqrt());
            Some(rule.declaration().rate_factor?(options[tensor.group.0]?, weights, direction))
        });
        Self { rate_factors: factors.collect(), surveys: false, ..found }
    }

    /// `None` for a tensor that has no part in this pass.
    pub fn of(&self, position: usize) -> Option<Reduced<'_>> {
        let rate_factor = self.rate_factors.get(position).copied().flatten();
        let moments = self.moments.get(position).and_then(Option::as_ref);
        let reduced = Reduced { moments, surveys: self.surveys, rate_factor };
        (!self.surveys || rate_factor.is_some()).then_some(reduced)
    }
}

/// Takes the moments of rows and columns out of the jobs of the tensors that train, and moves them on.
fn advance_pools<'a>(
    level: Level,
    run: &Run<CpuHome>,
    decision: &Decision,
    jobs: &mut [Job<'a>],
) -> Vec<Option<Pooled<'a>>> {
    let description = &run.description;
    let poolings: Vec<_> =
        description.groups.iter().map(|group| group.as_ref()?.rule.pooling()).collect();
    let (mut pooled, mut tensors) = (Vec::new(), Vec::new());
    for job in jobs.iter_mut().filter(|job| job.part.trains && job.len > 0) {
        let Some(pooling) = poolings[job.part.group.0] else { continue };
        let Some(pool) = pooling.pool(&description.tensors[job.part.position].shape) else {
            continue;
        };
        if job.start == 0 {
            let take = |slot| cast_mut(std::mem::take(&mut job.arrays[Array::State(slot)]));
            tensors.push((job.part.position, pool, [pooling.slot, pooling.slot + 1].map(take)));
        }
        pooled.push(&*job);
    }
    pooled.sort_unstable_by_key(|job| (job.part.position, job.start));
    let advance = |(position, pool, [rows, columns]): (usize, _, [&'a mut [f32]; 2])| {
        let [first, end] = [position, position + 1]
            .map(|position| pooled.partition_point(|job| job.part.position < position));
        let (group, options) =
            (description.live_group(pooled[first].part.group), &description.options);
        let Record { settings, home, .. } = &run.records[position];
        let numbers = Numbers::new(group, options, decision, settings.lr_scale, home.counters);
        let (formats, jobs) = (Config::new(group, options).formats, &pooled[first..end]);
        (position, Pooler { level, pool, formats, numbers, jobs }.advance(rows, columns))
    };
    let mut by_position: Vec<_> = run.records.iter().map(|_| None).collect();
    for (position, moments) in tensors.into_par_iter().map(advance).collect::<Vec<_>>() {
        by_position[position] = Some(moments);
    }
    by_position
}
