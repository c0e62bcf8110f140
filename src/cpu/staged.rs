//! Updates a tile by way of full-precision copies. This serves what the inner loop leaves out:
//! other formats, column rates, clipping by value, and gradients that are not finite.

use std::ops::Range;

use super::job::Job;
use super::stages::*;
use super::step::Task;
use super::sweep::Constants;
use super::tile::{TILE, part};
use crate::formats::int8::{BLOCK, Encoder, Moments};
use crate::formats::noise::Noise;
use crate::formats::{bf16::Bf16, by_format};
use crate::layout::PerArray;
use crate::{Float, Format, Precision, StateFormat};

#[repr(C, align(64))]
pub(super) struct Scratch<T> {
    weights: [T; TILE],
    grads: [T; TILE],
    first: [T; TILE],
    second: [T; TILE],
    pub encoder: Encoder,
}

/// Narrow weights and state exist only where `T` is f32.
fn singles<T: Float>(values: &mut [T]) -> &mut [f32] {
    bytemuck::cast_slice_mut(values)
}

/// The tile's weights in full precision: in place, as the master copy, or in `scratch`.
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
        Self { weights: zeros, grads: zeros, first: zeros, second: zeros, encoder: Encoder::new() }
    }

    /// `plain_grads` says that the gradients are finite and need only scaling. Returns how many
    /// were not finite.
    pub fn update(
        &mut self,
        task: &Task<T>,
        job: &mut Job,
        tile: &Range<usize>,
        plain_grads: bool,
    ) -> usize {
        let (precision, mut constants) = (task.precision, task.constants);
        let PerArray([weights, grads, first, second, third, master, average, scales]) =
            &mut job.view;
        let (position, len) = (job.start + tile.start, tile.len());
        let noise = Noise::new(task.noise_key, position as u32);
        let blocks = tile.start / BLOCK..tile.end.div_ceil(BLOCK);
        let padded = tile.start..blocks.end * BLOCK;

        let wide_weights = full_weights(precision, weights, master, &mut self.weights, tile);
        let mut non_finite = 0;
        let wide_grads = if precision.grads == Format::F32 && plain_grads {
            part(grads, tile)
        } else {
            let copy = &mut self.grads[..len];
            by_format!(precision.grads, Codec => widen::<Codec, T>(part(grads, tile), copy), _ => copy.copy_from_slice(part(grads, tile)));
            if !plain_grads {
                non_finite =
                    scale_and_clip(copy, task.grad_prescale, constants.grad_scale, task.grad_limit);
                constants = Constants { grad_scale: T::of(1.0), ..constants };
            }
            copy
        };
        let mut state = [&mut self.first[..], &mut self.second[..], part(third, tile)];
        match precision.state {
            StateFormat::F32 => (state[0], state[1]) = (part(first, tile), part(second, tile)),
            StateFormat::Bf16 => {
                widen::<Bf16, T>(part(first, tile), state[0]);
                widen::<Bf16, T>(part(second, tile), state[1]);
            }
            StateFormat::Int8 => {
                let [wide_first, wide_second, _] = state.each_mut().map(|values| singles(values));
                decode_blocks(
                    part(first, &padded),
                    part(second, &padded),
                    part(scales, &blocks),
                    wide_first,
                    wide_second,
                );
                if task.flushes() {
                    flush(&mut wide_first[..len]);
                    flush(&mut wide_second[..len]);
                }
            }
        }

        for run in finite_runs(wide_grads, non_finite) {
            let (sweep, rates) = match &task.column_rates {
                Some(rates) => {
                    (task.sweeps.by_column, &rates[position % job.part.row_len + run.start..])
                }
                None => (task.sweeps.wide, &[][..]),
            };
            let [first, second, third] =
                state.each_mut().map(|values| values.get_mut(run.clone()).unwrap_or_default());
            sweep(
                &constants,
                noise,
                &mut wide_weights[run.clone()],
                [&wide_grads[run]; 2],
                first,
                second,
                third,
                rates,
            );
        }

        move_average(part(average, tile), wide_weights, task.average_share);
        by_format!(precision.params, Codec => {
            let updated = if precision.master_weights { part(master, tile) } else { &mut self.weights[..len] };
            match precision.rounds_stochastically() {
                true => narrow::<Codec, T, _>(updated, noise, |draw| Some(draw.weight()), part(weights, tile)),
                false => narrow::<Codec, T, _>(updated, noise, |_| None, part(weights, tile)),
            }
        }, _ => {});
        match precision.state {
            StateFormat::F32 => {}
            StateFormat::Bf16 => {
                narrow::<Bf16, T, _>(
                    &self.first,
                    noise,
                    |draw| Some(draw.first()),
                    part(first, tile),
                );
                narrow::<Bf16, T, _>(
                    &self.second,
                    noise,
                    |draw| Some(draw.second()),
                    part(second, tile),
                );
            }
            StateFormat::Int8 => {
                let values = Moments {
                    first: &*singles(&mut self.first[..padded.len()]),
                    second: singles(&mut self.second[..padded.len()]),
                };
                let (first, second) = (part(first, &padded), part(second, &padded));
                encode_blocks(
                    &mut self.encoder,
                    values,
                    noise,
                    first,
                    second,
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
