//! Takes a run of elements through the inner loop, a tile at a time: directly where the loop
//! handles the formats and gradients, and otherwise [staged](super::staged).

use std::ops::Range;

use bytemuck::Pod;

use super::job::Job;
use super::staged::Scratch;
use super::stages::{finish_blocks, flush, flush_bf16, peak_of, peak_of_halves};
use super::step::Task;
use super::store::{cast, cast_mut};
use crate::formats::int8::{BLOCK, QUADS};
use crate::formats::noise::Noise;
use crate::formats::{Half, by_format};
use crate::layout::{Array, PerArray};
use crate::{Float, Format, Precision, StateFormat, StepOptions};

/// A tile of each array fits the L1 cache.
pub(super) const TILE: usize = 4 * QUADS;
/// State that decays towards zero would linger as a subnormal, which many CPUs handle slowly.
/// Flushing it once in this many steps keeps that work out of the inner loop.
const FLUSH_INTERVAL: u32 = 16;

/// The loop that a tensor's ordinary tiles take.
#[derive(Clone, Copy)]
pub(super) enum Route {
    Wide,
    Bf16Params,
    AllBf16,
    Compact,
    Staged,
}

impl Route {
    pub fn new(precision: Precision, has_state: bool, options: &StepOptions) -> Self {
        let state = if has_state { precision.state } else { StateFormat::F32 };
        match (precision.params, precision.grads, state) {
            (Format::F32, Format::F32, StateFormat::F32) => Self::Wide,
            // The average follows the weight before it is rounded.
            _ if !precision.rounds_stochastically() || options.ema_decay.is_some() => Self::Staged,
            (Format::Bf16, Format::Bf16, StateFormat::F32) => Self::Bf16Params,
            (Format::Bf16, Format::Bf16, StateFormat::Bf16) => Self::AllBf16,
            (Format::Bf16, Format::Bf16, StateFormat::Int8) => Self::Compact,
            _ => Self::Staged,
        }
    }
}

pub(super) fn tiles(run: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let mut start = run.start;
    std::iter::from_fn(move || {
        let tile = start..run.end.min(start + TILE);
        start = tile.end;
        (!tile.is_empty()).then_some(tile)
    })
}

/// The tile's part of an array, or nothing if the tensor lacks it.
#[inline(always)]
pub(super) fn part<'a, E: Pod>(bytes: &'a mut [u8], tile: &Range<usize>) -> &'a mut [E] {
    cast_mut(bytes).get_mut(tile.clone()).unwrap_or_default()
}

impl<T: Float> Task<'_, T> {
    /// Updates a run of elements. Returns how many gradients were not finite.
    #[inline(always)]
    pub fn update(
        &self,
        job: &mut Job,
        run: Range<usize>,
        scratch: &mut Option<Scratch<T>>,
    ) -> usize {
        let (mut non_finite, mut known_peak) = (0, None);
        for tile in tiles(run.clone()) {
            if self.flushes() {
                self.flush_state(job, &tile);
            }
            // Looking first is cheaper than guarding every element. A NaN fails this too.
            let peak = known_peak.unwrap_or_else(|| self.peak(job, &tile));
            let plain_grads = (peak * self.constants.grad_scale).abs() <= self.grad_limit
                && self.grad_prescale == T::of(1.0);
            let upcoming = Some(tile.end..tile.end + TILE).filter(|next| next.end <= run.end);
            known_peak = None;
            if plain_grads && self.goes_directly(tile.len()) {
                let peak =
                    self.update_directly(job, &tile, upcoming.as_ref().unwrap_or(&tile), scratch);
                known_peak = upcoming.and(peak);
            } else {
                non_finite +=
                    scratch.get_or_insert_with(Scratch::new).update(self, job, &tile, plain_grads);
            }
            if self.zeroes_grads {
                job.zero_grads(tile);
            }
        }
        non_finite
    }

    pub fn flushes(&self) -> bool {
        self.constants.step.count.is_multiple_of(FLUSH_INTERVAL)
    }

    /// 8-bit state is flushed while it is staged.
    fn flush_state(&self, job: &mut Job, tile: &Range<usize>) {
        flush::<T>(part(job.view[Array::Third], tile));
        for array in [Array::First, Array::Second] {
            match self.precision.state {
                StateFormat::F32 => flush::<T>(part(job.view[array], tile)),
                StateFormat::Bf16 => flush_bf16(part(job.view[array], tile)),
                StateFormat::Int8 => {}
            }
        }
    }

    #[inline(always)]
    fn peak(&self, job: &Job, tile: &Range<usize>) -> T {
        let grads = &*job.view[Array::Grads];
        by_format!(
            self.precision.grads,
            Codec => Codec::widen(peak_of_halves(&cast(grads)[tile.clone()])).into(),
            _ => peak_of::<T>(&cast(grads)[tile.clone()])
        )
    }

    #[inline(always)]
    fn goes_directly(&self, len: usize) -> bool {
        self.column_rates.is_none()
            && match self.route {
                Route::Wide => true,
                Route::Bf16Params | Route::AllBf16 => len.is_multiple_of(2),
                Route::Compact => len.is_multiple_of(BLOCK) && !self.flushes(),
                Route::Staged => false,
            }
    }

    /// Returns the largest magnitude among the `upcoming` gradients, if the loop looked at them.
    #[inline(always)]
    fn update_directly(
        &self,
        job: &mut Job,
        tile: &Range<usize>,
        upcoming: &Range<usize>,
        scratch: &mut Option<Scratch<T>>,
    ) -> Option<T> {
        let Self { sweeps, constants, .. } = self;
        let PerArray([weights, grads, first, second, third, _, average, scales]) = &mut job.view;
        let noise = Noise::new(self.noise_key, (job.start + tile.start) as u32);
        macro_rules! sweep {
            ($sweep:expr) => {{
                let grads = [&cast(grads)[tile.clone()], &cast(grads)[upcoming.clone()]];
                let (first, second, third) =
                    (part(first, tile), part(second, tile), part(third, tile));
                Some($sweep(
                    constants,
                    noise,
                    part(weights, tile),
                    grads,
                    first,
                    second,
                    third,
                    &[],
                ))
            }};
        }
        match self.route {
            Route::Wide => {
                let peak = sweep!(sweeps.wide);
                if !average.is_empty() {
                    super::stages::move_average(
                        part(average, tile),
                        part(weights, tile),
                        self.average_share,
                    );
                }
                peak
            }
            Route::Bf16Params => sweep!(sweeps.bf16_params),
            Route::AllBf16 => sweep!(sweeps.all_bf16),
            Route::Compact => {
                let encoder = &mut scratch.get_or_insert_with(Scratch::new).encoder;
                let scales = part(scales, &(tile.start / BLOCK..tile.end / BLOCK));
                let (first, second) = (part(first, tile), part(second, tile));
                encoder.spread(scales);
                (sweeps.compact)(
                    constants,
                    noise,
                    part(weights, tile),
                    part(grads, tile),
                    first,
                    second,
                    encoder,
                );
                finish_blocks(encoder, noise, first, second, scales);
                None
            }
            Route::Staged => unreachable!("a staged tile does not go directly"),
        }
    }
}
