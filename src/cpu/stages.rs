//! The short loops that run over a tile before and after the rule's.

use std::ops::Range;

use super::sweep::vectorised;
use crate::Float;
use crate::formats::Half;
use crate::formats::int8::{self, Encoder, Moments};
use crate::formats::noise::{Draw, Noise};
use crate::formats::weights::{full_weight, next_average};
use crate::rules::math::{max, min};

#[inline(always)]
fn is_finite<T: Float>(x: T) -> bool {
    x.abs() < T::of(f64::INFINITY)
}

pub(super) fn finite_runs<T: Float>(
    grads: &[T],
    non_finite: usize,
) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0_usize;
    let lengths = grads.split(|&grad| !is_finite(grad)).map(<[T]>::len);
    // The last run, which is usually the only one, needs no search.
    let lengths = lengths.take(non_finite).chain([usize::MAX]);
    lengths.map(move |len| {
        let run = start..grads.len().min(start.saturating_add(len));
        start = run.end + 1;
        run
    })
}

vectorised! {
    /// The largest magnitude. On the bits, where a NaN is larger than any number.
    pub(super) fn peak_of<T: Float>(grads: &[T]) -> T {
        let zero = T::of(0.0).magnitude_bits();
        bytemuck::cast(grads.iter().fold(zero, |peak, grad| peak.max(grad.magnitude_bits())))
    }

    pub(super) fn peak_of_halves(grads: &[u16]) -> u16 {
        grads.iter().fold(0, |peak, &grad| peak.max(grad & 0x7fff))
    }

    /// Gradients that are not finite become NaN, and are counted.
    pub(super) fn scale_and_clip<T: Float>(grads: &mut [T], prescale: T, scale: T, limit: T) -> usize {
        let mut non_finite = 0_u32;
        for grad in grads {
            let clipped = min(max(*grad * prescale * scale, -limit), limit);
            non_finite = non_finite.wrapping_add(u32::from(!is_finite(*grad)));
            *grad = if is_finite(*grad) { clipped } else { T::of(f64::NAN) };
        }
        non_finite as usize
    }

    // These select by multiplying. A conditional store would become a masked one, which is very
    // slow on some CPUs.
    pub(super) fn flush<T: Float>(state: &mut [T]) {
        for value in state {
            *value = *value * T::of(if value.abs() < f32::MIN_POSITIVE.into() { 0.0 } else { 1.0 });
        }
    }

    pub(super) fn flush_bf16(state: &mut [u16]) {
        for value in state {
            *value *= u16::from(*value & 0x7f80 != 0);
        }
    }

    pub(super) fn widen<H: Half, T: Float>(stored: &[u16], values: &mut [T]) {
        for (value, &stored) in values.iter_mut().zip(stored) {
            *value = H::widen(stored).into();
        }
    }

    pub(super) fn narrow<H: Half, T: Float, D: Fn(Draw) -> Option<u32>>(values: &[T], noise: Noise, draw: D, stored: &mut [u16]) {
        let mut noise = noise;
        for (stored, value) in stored.iter_mut().zip(values) {
            *stored = H::narrow(value.to_f32(), draw(noise.draw()));
        }
    }

    pub(super) fn reconcile<H: Half>(stored: &[u16], master: &mut [f32]) {
        // The copies nearly always agree, and only looking is much cheaper than storing.
        let pairs = master.iter().zip(stored);
        if pairs.fold(0, |differences, (&master, &stored)| differences | (H::narrow(master, None) ^ stored)) != 0 {
            for (master, &stored) in master.iter_mut().zip(stored) {
                *master = full_weight::<H>(stored, *master);
            }
        }
    }

    pub(super) fn move_average<T: Float>(average: &mut [T], weights: &[T], share: T) {
        for (average, &weight) in average.iter_mut().zip(weights) {
            *average = next_average(*average, weight, share);
        }
    }

    pub(super) fn decode_blocks(first_codes: &[u8], second_codes: &[u8], scales: &[u32], first: &mut [f32], second: &mut [f32]) {
        int8::decode(Moments { first: first_codes, second: second_codes }, scales, Moments { first, second });
    }

    pub(super) fn encode_blocks(encoder: &mut Encoder, values: Moments<&[f32]>, noise: Noise, first: &mut [u8], second: &mut [u8], scales: &mut [u32]) {
        let mut noise = noise;
        encoder.encode(values, || noise.draw(), Moments { first, second }, scales);
    }

    pub(super) fn finish_blocks(encoder: &mut Encoder, noise: Noise, first: &mut [u8], second: &mut [u8], scales: &mut [u32]) {
        let mut noise = noise;
        encoder.finish(|| noise.draw(), first, second, scales);
    }
}
