//! Sums the squares of a job's gradients. Twin: `shaders/measure.wgsl`.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16, u16x16};

use super::store::cast;
use crate::formats::format::Format;
use crate::math::simd::{LANES, Order, read_padded};
use crate::step::totals::Totals;

/// Separate sums, enough to hide the latency of an addition.
const SUMS: usize = 4;
/// Short runs all land in the same few lanes, so many of them would lose digits.
const RUNS_IN_F32: usize = 32;

fn grad_at(format: Format, grads: &[u8], index: usize) -> f64 {
    match format {
        Format::F32 => cast::<f32>(grads)[index].into(),
        Format::Bf16 => cast::<half::bf16>(grads)[index].into(),
        Format::F16 => cast::<half::f16>(grads)[index].into(),
    }
}

fn exact_totals(format: Format, grads: &[u8], runs: &[Range<usize>]) -> Totals {
    let one = |grad: f64| match grad.is_finite() {
        true => Totals { squares: grad * grad, non_finite: 0 },
        false => Totals { squares: 0.0, non_finite: 1 },
    };
    runs.iter().cloned().flatten().map(|index| one(grad_at(format, grads, index))).sum()
}

pub(super) fn totals(
    level: Level,
    format: Format,
    loss_scale: f32,
    grads: &[u8],
    runs: &[Range<usize>],
) -> Totals {
    // Otherwise a grown loss scale would make the squares of ordinary gradients overflow. A power
    // of two changes no digit.
    let unit = f32::from_bits(loss_scale.max(1.0).to_bits() & 0x7f80_0000).recip();
    let sum = |runs: &[Range<usize>]| {
        dispatch!(level, simd => match format {
            Format::F32 => sum_squares(simd, Format::F32, unit, grads, runs),
            Format::Bf16 => sum_squares(simd, Format::Bf16, unit, grads, runs),
            Format::F16 => sum_squares(simd, Format::F16, unit, grads, runs),
        })
    };
    let squares: f64 = runs.chunks(RUNS_IN_F32).map(sum).map(f64::from).sum();
    match squares.is_finite() {
        true => Totals { squares: squares / f64::from(unit).powi(2), non_finite: 0 },
        // Rare: either a gradient is not finite, or the squares need the range of f64.
        false => exact_totals(format, grads, runs),
    }
}

#[inline(always)]
fn add_squares<S: Simd>(sum: &mut f32x16<S>, format: Format, unit: f32, bytes: &[u8]) {
    let grads = match format {
        Format::F32 => f32x16::load_array(sum.simd, read_padded(bytes)),
        // A sum does not care in which order it gets them.
        _ => format.widen(Order::Pairs, u16x16::load_array(sum.simd, read_padded(bytes))),
    } * unit;
    *sum = grads.mul_add(grads, *sum);
}

#[inline(always)]
fn sum_squares<S: Simd>(
    simd: S,
    format: Format,
    unit: f32,
    grads: &[u8],
    runs: &[Range<usize>],
) -> f32 {
    let (mut sums, size) = ([f32x16::splat(simd, 0.0); SUMS], format.size());
    for run in runs {
        let mut groups = grads[run.start * size..run.end * size].chunks_exact(SUMS * LANES * size);
        for group in &mut groups {
            for (index, sum) in sums.iter_mut().enumerate() {
                add_squares(sum, format, unit, &group[index * LANES * size..]);
            }
        }
        for rest in groups.remainder().chunks(LANES * size) {
            add_squares(&mut sums[0], format, unit, rest);
        }
    }
    ((sums[0] + sums[1]) + (sums[2] + sums[3])).reduce_sum()
}
