//! bfloat16: the upper half of an f32.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u16x16, u32x16};

use crate::math::number::Number;
use crate::math::simd::Order;

#[inline(always)]
pub(super) fn widen<S: Simd>(order: Order, stored: u16x16<S>) -> f32x16<S> {
    f32x16::from_bits(order.spread(stored))
}

#[inline(always)]
pub(super) fn narrow<S: Simd>(
    order: Order,
    values: f32x16<S>,
    noise: Option<u32x16<S>>,
    saturates: bool,
) -> u16x16<S> {
    let bits =
        if saturates { values.within(half::bf16::MAX.to_f32_const()) } else { values }.to_bits();
    let to_even = ((bits >> 16) & 1) + 0x7fff;
    order.gather(bits + noise.unwrap_or(to_even))
}
