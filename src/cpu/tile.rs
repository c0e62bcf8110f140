//! Updates a tile that fits the L1 cache, widening the formats that the inner loop lacks.

use std::ops::Range;

use bytemuck::Pod;

use super::step::{Job, Task};
use super::store::{cast, cast_mut};
use super::sweep::vectorised;
use crate::formats::int8::{self, BLOCK, Moments};
use crate::formats::noise::{Draw, Noise};
use crate::formats::weights::{full_weight, next_average};
use crate::formats::{Half, bf16::Bf16, by_format};
use crate::layout::PerArray;
use crate::{Float, Format, Precision, StateFormat};

pub(super) const TILE: usize = 512;

#[repr(C, align(64))]
pub(super) struct Scratch<T> {
    weights: [T; TILE],
    grads: [T; TILE],
    first: [T; TILE],
    second: [T; TILE],
    ones: [T; TILE],
}

/// The tile's part of an array, or nothing if the tensor lacks it.
#[inline(always)]
fn part<'a, E: Pod>(bytes: &'a mut [u8], tile: &Range<usize>) -> &'a mut [E] {
    cast_mut(bytes).get_mut(tile.clone()).unwrap_or_default()
}

/// Narrow weights and state exist only where `T` is f32.
fn singles<T: Float>(values: &mut [T]) -> &mut [f32] {
    bytemuck::cast_slice_mut(values)
}

/// The tile's weights in full precision: in place, as the master copy, or in `scratch`.
#[inline(always)]
fn full_weights<'a, T: Float>(
    precision: Precision,
    weights: &'a mut [u8],
    master: &'a mut [u8],
    scratch: &'a mut [T],
    tile: &Range<usize>,
) -> &'a mut [T] {
    by_format!(precision.params, Codec => {
        if precision.master_weights {
            reconcile::<Codec>(part(weights, tile), part(master, tile));
            part(master, tile)
        } else {
            widen::<Codec, T>(part(weights, tile), scratch);
            &mut scratch[..tile.len()]
        }
    }, _ => part(weights, tile))
}

impl<T: Float> Scratch<T> {
    pub fn new() -> Self {
        let zeros = [T::of(0.0); TILE];
        Self { weights: zeros, grads: zeros, first: zeros, second: zeros, ones: [T::of(1.0); TILE] }
    }

    /// Returns how many gradients were not finite.
    pub fn update(&mut self, task: &Task<T>, job: &mut Job, tile: Range<usize>) -> u32 {
        let Task { precision, sweeps, constants, .. } = task;
        let PerArray([weights, grads, first, second, third, master, average, scales]) =
            &mut job.view;
        let (position, len) = (job.start + tile.start, tile.len());
        let noise = Noise::new(task.noise_key, position as u32);
        let rates = task
            .column_rates
            .as_ref()
            .map_or(&self.ones[..], |rates| &rates[position % task.row_len..]);
        let third = part(third, &tile);
        let direct_bf16 = (precision.params, precision.grads) == (Format::Bf16, Format::Bf16)
            && precision.rounds_stochastically()
            && average.is_empty();
        if direct_bf16 && precision.state == StateFormat::Bf16 {
            return (sweeps.all_bf16)(
                constants,
                noise,
                part(weights, &tile),
                part(grads, &tile),
                part(first, &tile),
                part(second, &tile),
                third,
                rates,
            );
        }

        let blocks = tile.start / BLOCK..tile.end.div_ceil(BLOCK);
        let padded = tile.start..blocks.end * BLOCK;
        let (wide_first, wide_second) = match precision.state {
            StateFormat::F32 => (part(first, &tile), part(second, &tile)),
            StateFormat::Bf16 => {
                widen::<Bf16, T>(part(first, &tile), &mut self.first);
                widen::<Bf16, T>(part(second, &tile), &mut self.second);
                (&mut self.first[..], &mut self.second[..])
            }
            StateFormat::Int8 => {
                let (first_values, second_values) =
                    (singles(&mut self.first), singles(&mut self.second));
                decode_blocks(
                    part(first, &padded),
                    part(second, &padded),
                    part(scales, &blocks),
                    first_values,
                    second_values,
                );
                (&mut self.first[..], &mut self.second[..])
            }
        };

        let non_finite = if direct_bf16 {
            (sweeps.bf16_params)(
                constants,
                noise,
                part(weights, &tile),
                part(grads, &tile),
                wide_first,
                wide_second,
                third,
                rates,
            )
        } else {
            let wide_grads = by_format!(precision.grads, Codec => {
                widen::<Codec, T>(part(grads, &tile), &mut self.grads);
                &self.grads[..]
            }, _ => &cast(grads)[tile.clone()]);
            let wide_weights = full_weights(*precision, weights, master, &mut self.weights, &tile);
            let non_finite = (sweeps.wide)(
                constants,
                noise,
                wide_weights,
                wide_grads,
                wide_first,
                wide_second,
                third,
                rates,
            );
            if !average.is_empty() {
                move_average(part(average, &tile), wide_weights, task.average_share);
            }
            by_format!(precision.params, Codec => {
                let updated = if precision.master_weights { part(master, &tile) } else { &mut self.weights[..len] };
                match precision.rounds_stochastically() {
                    true => narrow::<Codec, T, _>(updated, noise, |draw| Some(draw.weight()), part(weights, &tile)),
                    false => narrow::<Codec, T, _>(updated, noise, |_| None, part(weights, &tile)),
                }
            }, _ => {});
            non_finite
        };

        match precision.state {
            StateFormat::F32 => {}
            StateFormat::Bf16 => {
                narrow::<Bf16, T, _>(
                    &self.first,
                    noise,
                    |draw| Some(draw.first()),
                    part(first, &tile),
                );
                narrow::<Bf16, T, _>(
                    &self.second,
                    noise,
                    |draw| Some(draw.second()),
                    part(second, &tile),
                );
            }
            StateFormat::Int8 => {
                let [first_values, second_values] = [&mut self.first, &mut self.second]
                    .map(|values| singles(&mut values[..padded.len()]));
                encode_blocks(
                    first_values,
                    second_values,
                    noise,
                    part(first, &padded),
                    part(second, &padded),
                    part(scales, &blocks),
                );
            }
        }
        non_finite
    }

    /// Starts the average of elements that have none.
    pub fn seed_average(&mut self, task: &Task<T>, job: &mut Job, tile: Range<usize>) {
        let PerArray([weights, .., master, average, _]) = &mut job.view;
        let weights = full_weights(task.precision, weights, master, &mut self.weights, &tile);
        move_average(part(average, &tile), weights, T::of(0.0));
    }
}

vectorised! {
    fn widen<H: Half, T: Float>(stored: &[u16], values: &mut [T]) {
        for (value, &stored) in values.iter_mut().zip(stored) {
            *value = H::widen(stored).into();
        }
    }

    fn narrow<H: Half, T: Float, D: Fn(Draw) -> Option<u32>>(values: &[T], noise: Noise, draw: D, stored: &mut [u16]) {
        let mut noise = noise;
        for (stored, value) in stored.iter_mut().zip(values) {
            *stored = H::narrow(value.to_f32(), draw(noise.draw()));
        }
    }

    fn reconcile<H: Half>(stored: &[u16], master: &mut [f32]) {
        for (master, &stored) in master.iter_mut().zip(stored) {
            *master = full_weight::<H>(stored, *master);
        }
    }

    fn move_average<T: Float>(average: &mut [T], weights: &[T], share: T) {
        for (average, &weight) in average.iter_mut().zip(weights) {
            *average = next_average(*average, weight, share);
        }
    }

    fn decode_blocks(first_codes: &[u8], second_codes: &[u8], scales: &[u32], first: &mut [f32], second: &mut [f32]) {
        int8::decode(Moments { first: first_codes, second: second_codes }, scales, Moments { first, second });
    }

    fn encode_blocks(first: &mut [f32], second: &mut [f32], noise: Noise, first_codes: &mut [u8], second_codes: &mut [u8], scales: &mut [u32]) {
        let (mut noise, codes) = (noise, Moments { first: first_codes, second: second_codes });
        int8::encode(Moments { first, second }, || noise.draw(), codes, scales);
    }
}
