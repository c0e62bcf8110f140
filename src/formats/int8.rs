//! 8-bit state in blocks of 32 that share one word of scales.
//!
//! Both codes are a float's exponent and top mantissa bits. The grid is then linear between
//! neighbouring codes, so adding noise to the bits rounds without bias.
//!
//! - The second moment is stored as its root, on 16 codes an octave below the block's top, which
//!   lies on the same grid. Code 0 is exactly zero; anything else too small takes code 1.
//! - The first moment is a sign and the code of `1 + top·|x|/peak`. Beside a second moment, `x`
//!   is its ratio to the root. Rounding never takes that past the block's peak, so no step
//!   outgrows the largest exact one, however wrong a tiny root is.
//!
//! The scales are the top's code in 12 bits, above the peak's upper 20 bits, both rounded up.
//!
//! What a code stands for fits a bf16, so most of the work is done on 16-bit lanes.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i8x16, i16x16, u8x16, u16x16, u32x16};

use super::bf16;
use crate::math::simd::Order;

pub(crate) const BLOCK: usize = 32;

/// 1 as a bf16.
const ONE: u16 = 0x3f80;
const ROOT_DIGITS: u32 = 4;
const MIN_PEAK: f32 = power_of_two(-100);
const MAX_PEAK: f32 = power_of_two(126);
// These two keep a decoded moment finite.
const MAX_RATIO: f32 = power_of_two(60);
const MAX_ROOT: f32 = power_of_two(63);

const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

/// How the seven bits of a signed value's magnitude are shared between digits and range.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum SignedCode {
    /// 16 codes an octave over 8 octaves, for rules whose step grows with the value.
    #[default]
    Fine,
    /// 8 codes an octave over 16 octaves. A rule that steps by the value's sign moves a small
    /// element as far as a large one, so it needs range more than digits.
    Wide,
}

impl SignedCode {
    /// The mantissa bits.
    #[inline(always)]
    pub const fn digits(self) -> u32 {
        if matches!(self, Self::Fine) { 4 } else { 3 }
    }

    /// One less than the number that code 127 stands for.
    #[inline(always)]
    fn top(self) -> f32 {
        f32::from_bits(1_f32.to_bits() + (127 << (23 - self.digits()))) - 1.0
    }

    /// What a value is multiplied by when it is encoded.
    #[inline(always)]
    pub fn gain(self, scales: u32) -> f32 {
        self.top() / peak(scales)
    }

    /// The same when it is decoded.
    #[inline(always)]
    pub fn unit(self, scales: u32) -> f32 {
        peak(scales) * (1.0 / self.top())
    }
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

/// The level of a root's code 0.
#[inline(always)]
pub(crate) fn bottom(scales: u32) -> u16 {
    ((scales >> 20) as u16).wrapping_sub(255)
}

/// The exponent and the top `digits` mantissa bits, rounded with 16 bits of noise.
#[inline(always)]
fn level<S: Simd>(order: Order, magnitude: f32x16<S>, digits: u32, noise: u32x16<S>) -> u16x16<S> {
    order.gather(magnitude.to_bits() + (noise << (7 - digits))) >> (7 - digits)
}

#[inline(always)]
pub(crate) fn root_level<S: Simd>(order: Order, root: f32x16<S>, noise: u32x16<S>) -> u16x16<S> {
    level(order, root, ROOT_DIGITS, noise)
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
    code: SignedCode,
    x: f32x16<S>,
    gain: f32,
    noise: u32x16<S>,
) -> u8x16<S> {
    let level = level(order, x.abs() * gain + 1.0, code.digits(), noise);
    let code = (level - (ONE >> (7 - code.digits()))).min(0x7f);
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
    code: SignedCode,
    signed: u8x16<S>,
    roots: Option<u16x16<S>>,
    unit: f32,
) -> (f32x16<S>, f32x16<S>) {
    let (low, high) = signed.bitcast::<i8x16<S>>().widen();
    let codes = low.combine(high).cast_unsigned();
    let level = bf16::widen(order, ((codes & 0x7f) << (7 - code.digits())) + ONE);
    // The sign travels with the root, and drops out of its square.
    let roots = roots.unwrap_or(u16x16::splat(codes.simd, ONE)) ^ (codes & 0x8000);
    let root = bf16::widen(order, roots);
    ((level - 1.0) * unit * root, root * root)
}
