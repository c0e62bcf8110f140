//! Cuts a job into tiles, and takes those through the loops.

use std::ops::Range;

use fearless_simd::{Level, dispatch};

use super::cursor::{Task, Tile};
use super::job::Job;
use super::loops::{Live, Loops, Tally};
use super::numbers::Numbers;
use super::pool::Pooled;
use super::prefetch::{FAR_AHEAD, Streams, vectors_ahead};
use super::reductions::Reduced;
use super::specialty::{choose, lane_order};
use super::store::cast_mut;
use super::vector::Vector;
use crate::formats::blocks::{Coder, Moments, TILE};
use crate::formats::format::{Format, StateFormat};
use crate::formats::int8::BLOCK;
use crate::formats::weights::next_average;
use crate::math::simd::{LANES, Order};
use crate::model::group::Group;
use crate::model::layout::{Array, Coding, Layout, PerArray};
use crate::model::options::StepOptions;
use crate::rules::norms::{rescaled, surveying};
use crate::rules::pool::SHARE;
use crate::step::config::Config;

/// Runs that are shorter on average, and do not fill their vectors, are not worth a tile each.
const SHORT_RUN: usize = 64;

/// Updates the jobs of tensors that share a group and a step count.
pub(super) struct Updater<'a> {
    level: Level,
    pub task: Task<'a>,
    loops: Loops,
    /// The first scalar, before a tensor's own factor.
    rate: f32,
    /// The bytes of an element in each array but the scales.
    sizes: PerArray<usize>,
}

/// Room that one thread's updaters share.
#[derive(Default)]
pub(super) struct Scratch {
    coder: Option<Box<Coder>>,
    vectors: Vec<Live>,
    runs: Vec<Range<usize>>,
    estimates: Vec<f32>,
}

impl<'a> Updater<'a> {
    pub fn new(
        level: Level,
        group: &'a Group,
        options: &StepOptions,
        column_rates: bool,
        mut numbers: Numbers<'a>,
        Reduced { moments, surveys, .. }: Reduced,
    ) -> Self {
        let (rule, mut layout) = (&group.rule, Layout::new(group, options));
        let mut config = Config { column_rates, ..Config::new(group, options) };
        if let Some(slot) = config.pooled_slot().filter(|_| moments.is_some()) {
            layout[Array::State(slot)] = Some(Coding::Float(Format::F32));
            numbers.step.scalars[SHARE] = 0.0;
            if slot == 0 {
                config.formats.state = StateFormat::F32;
            }
        }
        if surveys {
            numbers.step.scalars = surveying(numbers.step.scalars);
            (config.column_rates, config.average, config.zero_grads) = (false, false, false);
            config.statistics = true;
        }
        let choice = choose(level, rule, &config, &numbers, moments.is_some());
        Self {
            level,
            task: Task {
                rule,
                config,
                codings: Array::STATE.map(|array| layout[array]),
                signed_code: rule.declaration().signed_code(),
                numbers,
                surveys,
                order: lane_order(choice.specialty),
            },
            loops: rule.for_kernel(choice),
            rate: numbers.step.scalars[0],
            sizes: PerArray::from_fn(|array| layout[array].map_or(0, Coding::element_size)),
        }
    }

    /// Applies the rule to the job's visible elements. For all of them, it also moves the average
    /// and zeroes the gradients, if the options say so.
    pub fn update(&mut self, job: &mut Job, reduced: Reduced, scratch: &mut Scratch) -> Tally {
        if let Some(factor) = reduced.rate_factor {
            self.task.numbers.step.scalars[0] = rescaled(self.rate.into(), factor) as f32;
        }
        let (Scratch { coder, vectors, runs, estimates }, config, mut tally) =
            (scratch, &self.task.config, Tally::default());
        job.find_runs(self.level, runs);
        // Masked rows of 8-bit state are whole blocks, so they are never short.
        let are_short = runs.len() > 1
            && !job.part.row_len.is_multiple_of(LANES)
            && runs.iter().map(Range::len).sum::<usize>() < runs.len() * SHORT_RUN;
        if are_short {
            Live::list(runs, vectors);
            let mut tile = self.tile(job, 0);
            self.lend_estimates(&mut tile, reduced.moments, runs, estimates);
            (self.loops.guarded)(self.level, &self.task, &mut tile, vectors, &mut tally);
            if config.zero_grads {
                job.zero_grads_in(runs);
            }
        } else {
            self.update_long(job, runs, coder, (reduced.moments, estimates), &mut tally);
        }

        if config.average || config.zero_grads {
            job.invert_runs(runs);
        }
        if config.average {
            Live::list(runs, vectors);
            self.move_average(&mut self.tile(job, 0), vectors);
        }
        if config.zero_grads {
            job.zero_grads_in(runs);
        }
        tally
    }

    fn tile<'job>(&self, job: &'job mut Job, start: usize) -> Tile<'job> {
        let mut arrays = PerArray(job.arrays.0.each_mut().map(|bytes| &mut **bytes));
        for (bytes, size) in arrays.0.iter_mut().zip(self.sizes.0) {
            *bytes = std::mem::take(bytes).get_mut(start * size..).unwrap_or_default();
        }
        Tile { arrays, position: job.start + start, ahead: 0, coder: None }
    }

    /// In a tensor with a pool, gives the tile estimates for these runs of its elements, in the
    /// place of their mean squares. What the loops store there is dropped.
    fn lend_estimates<'job>(
        &self,
        tile: &mut Tile<'job>,
        moments: Option<&Pooled>,
        runs: &[Range<usize>],
        estimates: &'job mut Vec<f32>,
    ) {
        let Some(moments) = moments else { return };
        let end = runs.last().map_or(0, |run| run.end);
        estimates.resize(estimates.len().max(end + 2 * LANES), 0.0);
        // From the start of a cache line, so that no vector spans two.
        let skipped = estimates.as_ptr().addr().wrapping_neg() / 4 % LANES;
        let estimates = &mut estimates[skipped..];
        for run in runs {
            let elements = tile.position + run.start..tile.position + run.end;
            moments.estimate(self.level, elements, &mut estimates[run.start..]);
        }
        let slot = self.task.config.pooled_slot().expect("only a rule that pools has moments");
        tile.arrays[Array::State(slot)] = bytemuck::cast_slice_mut(estimates);
    }

    fn update_long(
        &self,
        job: &mut Job,
        runs: &[Range<usize>],
        coder: &mut Option<Box<Coder>>,
        (moments, estimates): (Option<&Pooled>, &mut Vec<f32>),
        tally: &mut Tally,
    ) {
        let Config { formats, zero_grads, .. } = self.task.config;
        let has_blocks = formats.state == StateFormat::Int8;
        let reduces = moments.is_some() || self.task.surveys;
        let most = match (has_blocks || zero_grads, reduces) {
            // Both come back to a tile, which should then still be in the cache.
            (true, _) => TILE,
            // So should the estimates, and a survey's sums would lose digits over a whole job.
            (_, true) => 2 * TILE,
            _ => job.len,
        };
        // What follows a lone run is needed next. After a small tensor, that is its neighbour.
        let distance = if reduces { FAR_AHEAD } else { vectors_ahead(formats.params) };
        let ahead = if runs.len() == 1 { distance } else { 0 };
        let streams = Streams::new(job, runs);
        for (index, run) in runs.iter().enumerate() {
            streams.fetch_run(runs, index);
            let mut start = run.start;
            while start < run.end {
                let end = run.end.min(start + most);
                let mut tile = Tile { ahead, ..self.tile(job, start) };
                let all = 0..end - start;
                self.lend_estimates(&mut tile, moments, std::slice::from_ref(&all), estimates);
                match has_blocks {
                    true => self.sweep_blocks(
                        tile,
                        start..end,
                        coder.get_or_insert_with(|| Box::new(Coder::new())),
                        tally,
                    ),
                    false => self.sweep(&mut tile, end - start, end - start, tally),
                }
                if zero_grads {
                    job.zero_grads(start..end);
                }
                start = end;
            }
        }
    }

    /// Updates `len` elements. `padded` takes in the rest of a last block.
    fn sweep(&self, tile: &mut Tile, len: usize, padded: usize, tally: &mut Tally) {
        let Self { level, task, loops, .. } = self;
        let (mut index, whole) = (0, len / LANES);
        loop {
            if index < whole {
                index = (loops.fast)(*level, task, tile, index..whole, tally);
            }
            if index * LANES >= padded {
                return;
            }
            let live = Live::first(index, len.saturating_sub(index * LANES));
            (loops.guarded)(*level, task, tile, &[live], tally);
            index += 1;
        }
    }

    fn sweep_blocks<'job>(
        &self,
        mut tile: Tile<'job>,
        elements: Range<usize>,
        coder: &'job mut Coder,
        tally: &mut Tally,
    ) {
        let blocks = elements.start / BLOCK..elements.end.div_ceil(BLOCK);
        let padded = blocks.len() * BLOCK;
        let scales = &mut cast_mut(std::mem::take(&mut tile.arrays[Array::Scales]))[blocks];
        tile.coder.insert(coder).open(self.task.signed_code, scales);
        self.sweep(&mut tile, elements.len(), padded, tally);
        if self.task.surveys {
            return;
        }
        let Tile { arrays: PerArray([_, _, first, second, ..]), coder: Some(coder), .. } = tile
        else {
            unreachable!("the tile was given a coder")
        };
        let second = if self.sizes[Array::State(1)] == 1 { &mut second[..padded] } else { &mut [] };
        let codes = Moments { first: &mut first[..padded], second };
        dispatch!(self.level, simd => match self.task.order {
            Order::Plain => coder.finish(simd, Order::Plain, self.task.signed_code, codes, scales),
            Order::Pairs => coder.finish(simd, Order::Pairs, self.task.signed_code, codes, scales),
        });
    }

    /// Moves the average of elements that the rule does not update.
    fn move_average(&self, tile: &mut Tile, vectors: &[Live]) {
        let Task { config: Config { formats, .. }, numbers, .. } = self.task;
        dispatch!(self.level, simd => for live in vectors {
            let vector = Vector::<_, true> { simd, index: live.index as usize, ahead: 0 };
            let noise = tile.noise(simd, Order::Plain, numbers.average_key, vector.index).draw().bits();
            let PerArray([weights, .., master, average, _]) = &mut tile.arrays;
            let weight = vector.load_weights(formats.params, Order::Plain, weights, formats.master.then_some(&**master));
            let moved = next_average(vector.wide(average), weight, numbers.average_share, noise);
            vector.store_wide(average, moved, Some(live.lanes(simd, Order::Plain)));
        });
    }
}
