//! Noise for stochastic rounding. Twin: `shaders/noise.wgsl`.

use fearless_simd::prelude::*;
use fearless_simd::u32x16;

use super::simd::LANES;

#[inline]
fn mix_bits(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    x ^ (x >> 16)
}

/// Tensors are known by name, so that the noise does not depend on their order.
pub(crate) fn name_hash(name: &str) -> u32 {
    crc32fast::hash(name.as_bytes())
}

pub(crate) fn noise_key(seed: u32, name_hash: u32, count: u32) -> u32 {
    mix_bits(mix_bits(mix_bits(seed) ^ name_hash).wrapping_add(count))
}

const CURVE: u32 = 0x9e37_79b9;

/// The noise of sixteen elements after another.
///
/// Element `i` gets `key + slope·i + CURVE·i²`. The key makes each draw uniform and new in every
/// step, the slope makes any two independent, and the curve keeps neighbours apart whatever the
/// slope is. Moving on takes two additions, where a hash would need a multiplication and more.
#[derive(Clone, Copy)]
pub(crate) struct Noise<S: Simd> {
    now: u32x16<S>,
    to_next: u32x16<S>,
}

impl<S: Simd> Noise<S> {
    #[inline(always)]
    pub fn new(key: u32, elements: u32x16<S>) -> Self {
        let (slope, curved) = (mix_bits(key), elements * CURVE);
        let lanes = LANES as u32;
        Self {
            now: (curved + slope) * elements + key,
            to_next: (curved + curved + slope.wrapping_add(CURVE.wrapping_mul(lanes))) * lanes,
        }
    }

    #[inline(always)]
    pub fn draw(&mut self) -> Draw<S> {
        let draw = Draw(self.now);
        self.now += self.to_next;
        self.to_next += CURVE.wrapping_mul((2 * LANES * LANES) as u32);
        draw
    }
}

/// Two uniform 16-bit draws.
#[derive(Clone, Copy)]
pub(crate) struct Draw<S: Simd>(u32x16<S>);

impl<S: Simd> Draw<S> {
    /// Rounds every value to nearest: both of its draws are one half.
    #[inline(always)]
    pub fn middle(simd: S) -> Self {
        Self(u32x16::splat(simd, 0x8000_0000))
    }

    /// All 32 bits, of which the upper ones are the best.
    #[inline(always)]
    pub fn bits(self) -> u32x16<S> {
        self.0
    }

    /// An element's arrays share this one. Each stays unbiased, and the product of two errors is
    /// far below the last place.
    #[inline(always)]
    pub fn upper(self) -> u32x16<S> {
        self.0 >> 16
    }

    /// For the 8-bit first moment, whose error multiplies that of the root. The low bits alone
    /// would repeat down a column whose stride is a power of two.
    #[inline(always)]
    pub fn lower(self) -> u32x16<S> {
        (self.0 ^ self.upper()) & 0xffff
    }
}
