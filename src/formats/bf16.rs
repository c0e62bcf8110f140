//! bfloat16: the upper half of an f32.

use super::Half;
use crate::rules::math::within;

pub(crate) struct Bf16;

impl Bf16 {
    /// [`narrow`](Half::narrow) for a value that is known to be in range.
    #[inline(always)]
    pub fn round(value: f32, noise: Option<u32>) -> u16 {
        let bits = value.to_bits();
        let to_even = 0x7fff + ((bits >> 16) & 1);
        (bits.wrapping_add(noise.unwrap_or(to_even)) >> 16) as u16
    }
}

impl Half for Bf16 {
    #[inline(always)]
    fn widen(stored: u16) -> f32 {
        f32::from_bits(u32::from(stored) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32, noise: Option<u32>) -> u16 {
        Self::round(within(value, f32::from_bits(0x7f7f_0000).into()), noise)
    }
}
