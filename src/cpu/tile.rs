//! The fast path: cuts runs of elements into tiles, and takes those through the loops.

use std::ops::Range;

use fearless_simd::{Level, dispatch};

use super::job::Job;
use super::measure;
use super::mode::Mode;
use super::pass::Tile;
use super::prefetch::{Streams, vectors_ahead};
use super::store::cast_mut;
use super::sweep::{Live, Pick, Sweeps};
use super::task::{Particulars, Task, Updater};
use super::vector::Vector;
use crate::formats::blocks::{Coder, Moments, TILE};
use crate::formats::format::{Format, StateFormat};
use crate::formats::int8::{BLOCK, SignedCode};
use crate::formats::weights::next_average;
use crate::math::noise::Noise;
use crate::math::simd::{LANES, Order};
use crate::model::description::Group;
use crate::model::layout::{Array, PerArray};
use crate::model::options::StepOptions;
use crate::step::totals::Totals;

/// Runs that are shorter on average, and do not fill their vectors, are not worth a tile each.
const SHORT_RUN: usize = 64;

pub(super) struct Fast {
    level: Level,
    task: Task<f32>,
    mode: Mode,
    sweeps: Sweeps,
    signed_code: SignedCode,
    zeroes_grads: bool,
}

#[derive(Default)]
pub(super) struct Scratch {
    coder: Option<Box<Coder>>,
    vectors: Vec<Live>,
}

impl Fast {
    fn tile<'a>(&self, job: &'a mut Job, start: usize, particulars: Particulars<'a>) -> Tile<'a> {
        let sizes = self.mode.sizes();
        let mut arrays = PerArray(job.view.0.each_mut().map(|bytes| &mut **bytes));
        for (bytes, size) in arrays.0.iter_mut().zip(sizes.0) {
            *bytes = std::mem::take(bytes).get_mut(start * size..).unwrap_or_default();
        }
        Tile { arrays, particulars, position: job.start + start, ahead: 0, coder: None }
    }

    /// `padded` takes in the rest of a last block.
    fn sweep(&self, tile: &mut Tile, len: usize, padded: usize) -> u64 {
        let Self { level, task, mode, sweeps, .. } = self;
        let (mut index, whole, mut non_finite) = (0, len / LANES, 0);
        loop {
            if index < whole {
                index = (sweeps.hasty)(*level, task, mode, tile, index..whole);
            }
            if index * LANES >= padded {
                return non_finite;
            }
            let live = Live::first(index, len.saturating_sub(index * LANES));
            non_finite += (sweeps.careful)(*level, task, mode, tile, &[live]);
            index += 1;
        }
    }

    fn sweep_blocks<'a>(
        &self,
        mut tile: Tile<'a>,
        elements: Range<usize>,
        coder: &'a mut Coder,
    ) -> u64 {
        let blocks = elements.start / BLOCK..elements.end.div_ceil(BLOCK);
        let padded = blocks.len() * BLOCK;
        let scales = &mut cast_mut(std::mem::take(&mut tile.arrays[Array::Scales]))[blocks];
        tile.coder.insert(coder).open(self.signed_code, scales);
        let non_finite = self.sweep(&mut tile, elements.len(), padded);
        let Tile { arrays: PerArray([_, _, first, second, ..]), coder: Some(coder), .. } = tile
        else {
            unreachable!("the tile was given a coder")
        };
        let second = second.get_mut(..padded).unwrap_or_default();
        let codes = Moments { first: &mut first[..padded], second };
        dispatch!(self.level, simd => match self.mode.order {
            Order::Plain => coder.finish(simd, Order::Plain, self.signed_code, codes, scales),
            Order::Pairs => coder.finish(simd, Order::Pairs, self.signed_code, codes, scales),
        });
        non_finite
    }

    fn update_long(
        &self,
        job: &mut Job,
        runs: &[Range<usize>],
        particulars: Particulars,
        scratch: &mut Scratch,
    ) -> u64 {
        let has_blocks = self.mode.state == StateFormat::Int8;
        // Both come back to a tile, which should then still be in the cache.
        let most = if has_blocks || self.zeroes_grads { TILE } else { job.len };
        // What follows a lone run is needed next. After a small tensor, that is its neighbour.
        let ahead = if runs.len() == 1 { vectors_ahead(self.mode.params) } else { 0 };
        let (streams, mut non_finite) = (Streams::new(job, runs), 0);
        for (index, run) in runs.iter().enumerate() {
            streams.fetch_run(runs, index);
            let mut start = run.start;
            while start < run.end {
                let end = run.end.min(start + most);
                let mut tile = Tile { ahead, ..self.tile(job, start, particulars) };
                non_finite += match has_blocks {
                    true => self.sweep_blocks(
                        tile,
                        start..end,
                        scratch.coder.get_or_insert_with(|| Box::new(Coder::new())),
                    ),
                    false => self.sweep(&mut tile, end - start, end - start),
                };
                if self.zeroes_grads {
                    job.zero_grads(start..end);
                }
                start = end;
            }
        }
        non_finite
    }
}

impl Updater<f32> for Fast {
    type Scratch = Scratch;

    fn new(
        level: Level,
        group: &Group,
        options: &StepOptions,
        task: Task<f32>,
        column_rates: bool,
    ) -> Self {
        let (mode, place) = Mode::new(level, group, options, &task, column_rates);
        let sweeps = group.rule.for_kernel(Pick(place));
        Self {
            level,
            task,
            mode,
            sweeps,
            signed_code: group.rule.signed_code(),
            zeroes_grads: options.zero_grads,
        }
    }

    fn measure(
        level: Level,
        format: Format,
        loss_scale: f32,
        grads: &[u8],
        runs: &[Range<usize>],
    ) -> Totals {
        measure::totals(level, format, loss_scale, grads, runs)
    }

    fn update(
        &self,
        job: &mut Job,
        runs: &[Range<usize>],
        particulars: Particulars,
        scratch: &mut Scratch,
    ) -> u64 {
        // Masked rows of 8-bit state are whole blocks, so they are never short.
        let are_short = runs.len() > 1
            && !job.part.row_len.is_multiple_of(LANES)
            && runs.iter().map(Range::len).sum::<usize>() < runs.len() * SHORT_RUN;
        if !are_short {
            return self.update_long(job, runs, particulars, scratch);
        }
        let Self { level, task, mode, sweeps, .. } = self;
        Live::list(runs, &mut scratch.vectors);
        let mut tile = self.tile(job, 0, particulars);
        let non_finite = (sweeps.careful)(*level, task, mode, &mut tile, &scratch.vectors);
        if self.zeroes_grads {
            job.zero_grads_in(runs);
        }
        non_finite
    }

    fn move_average(&self, job: &mut Job, runs: &[Range<usize>], key: u32, scratch: &mut Scratch) {
        Live::list(runs, &mut scratch.vectors);
        let PerArray([weights, .., master, average, _]) = &mut job.view;
        let master = self.mode.master.then_some(&**master);
        dispatch!(self.level, simd => for live in &scratch.vectors {
            let vector = Vector::<_, true> { simd, index: live.index as usize, ahead: 0 };
            let weight = vector.load_weights(self.mode.params, Order::Plain, weights, master);
            let elements = Order::Plain.elements(simd) + (job.start + vector.index * LANES) as u32;
            let noise = Noise::new(key, elements).draw().bits();
            let moved = next_average(vector.wide(average), weight, self.task.average_share, noise);
            vector.store_wide(average, moved, Some(live.lanes(simd, Order::Plain)));
        });
    }
}
