//! 8-bit state in blocks of 32 that share one word of scales.
//!
//! Both codes are a float's exponent and top four mantissa bits. The grid is then linear between
//! neighbouring codes, so adding noise to the bits rounds without bias.
//!
//! - The second moment is stored as its root, on 16 codes an octave below the block's top, which
//!   lies on the same grid. Code 0 is exactly zero; anything else too small takes code 1.
//! - The first moment is a sign and the code of `1 + 247·|x|/peak`. Beside a second moment, `x`
//!   is its ratio to the root. Rounding never takes that past the block's peak, so no step
//!   outgrows the largest exact one, however wrong a tiny root is.
//!
//! The scales are the top's code in 12 bits, above the peak's upper 20 bits, both rounded up.
//!
//! What a code stands for fits a bf16, so most of the work is done on 16-bit lanes.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i8x16, i16x16, u8x16, u16x16, u32x16};

use super::bf16;
use crate::simd::Order;

pub(crate) const BLOCK: usize = 32;

const ONE_CODE: u16 = 0x7f0;
const SIGNED_TOP: f32 = 247.0;
const MIN_PEAK: f32 = power_of_two(-100);
const MAX_PEAK: f32 = power_of_two(126);
// These two keep a decoded moment finite.
const MAX_RATIO: f32 = power_of_two(60);
const MAX_ROOT: f32 = power_of_two(63);

const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

#[inline(always)]
pub(crate) fn scales(first_peak: f32, root_peak: f32, holds_ratio: bool) -> u32 {
    let peak = first_peak.clamp(MIN_PEAK, if holds_ratio { MAX_RATIO } else { MAX_PEAK });
    let top = root_peak.clamp(MIN_PEAK, MAX_ROOT).to_bits().wrapping_add(0x7_ffff) >> 19;
    (top << 20) | (peak.to_bits().wrapping_add(0x7ff) >> 11)
}

#[inline(always)]
fn peak(scales: u32) -> f32 {
    f32::from_bits((scales & 0xf_ffff) << 11)
}

/// What a signed value is multiplied by when it is encoded.
#[inline(always)]
pub(crate) fn gain(scales: u32) -> f32 {
    SIGNED_TOP / peak(scales)
}

/// The same when it is decoded.
#[inline(always)]
pub(crate) fn unit(scales: u32) -> f32 {
    peak(scales) * (1.0 / SIGNED_TOP)
}

/// The level of a root's code 0.
#[inline(always)]
pub(crate) fn bottom(scales: u32) -> u16 {
    ((scales >> 20) as u16).wrapping_sub(255)
}

/// The exponent and top four mantissa bits, rounded with 16 bits of noise.
#[inline(always)]
pub(crate) fn level<S: Simd>(order: Order, magnitude: f32x16<S>, noise: u32x16<S>) -> u16x16<S> {
    order.gather(magnitude.to_bits() + (noise << 3)) >> 3
}

/// Saturates.
#[inline(always)]
fn to_bytes<S: Simd>(codes: i16x16<S>) -> u8x16<S> {
    let (low, high) = codes.split();
    low.saturating_narrow(high).bitcast()
}

#[inline(always)]
pub(crate) fn encode_signed<S: Simd>(
    order: Order,
    x: f32x16<S>,
    gain: f32,
    noise: u32x16<S>,
) -> u8x16<S> {
    let code = (level(order, x.abs() * gain + 1.0, noise) - ONE_CODE).min(0x7f);
    let sign = (order.gather(x.to_bits()).cast_signed() >> 8) & !0x7f;
    to_bytes(code.cast_signed() | sign)
}

#[inline(always)]
pub(crate) fn encode_root<S: Simd>(level: u16x16<S>, bottom: u16) -> u8x16<S> {
    // A zero root is below every top, so only the floor decides whether it gets code 0.
    let code = (level - bottom).cast_signed().max(level.min(1).cast_signed());
    to_bytes(code - 0x80) ^ 0x80
}

/// The roots, as bf16.
#[inline(always)]
pub(crate) fn decode_root<S: Simd>(codes: u8x16<S>, bottom: u16) -> u16x16<S> {
    let (low, high) = codes.widen();
    let codes = low.combine(high);
    codes.simd_eq(0).select(u16x16::splat(codes.simd, 0), (codes + bottom) << 3)
}

/// The first and the second moment. Without a second one, `roots` is `None`.
#[inline(always)]
pub(crate) fn decode_moments<S: Simd>(
    order: Order,
    signed: u8x16<S>,
    roots: Option<u16x16<S>>,
    unit: f32,
) -> (f32x16<S>, f32x16<S>) {
    let (low, high) = signed.bitcast::<i8x16<S>>().widen();
    let codes = low.combine(high).cast_unsigned();
    let level = bf16::widen(order, ((codes & 0x7f) + ONE_CODE) << 3);
    // The sign travels with the root, and drops out of its square.
    let roots = roots.unwrap_or(u16x16::splat(codes.simd, ONE_CODE << 3)) ^ (codes & 0x8000);
    let root = bf16::widen(order, roots);
    ((level - 1.0) * unit * root, root * root)
}
