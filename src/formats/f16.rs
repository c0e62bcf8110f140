//! IEEE half precision, written on the bits so that it vectorises and can round stochastically.

use super::Half;

const REBIAS: u32 = 0x3800_0000;
const MIN_NORMAL: u32 = 0x3880_0000;
const MAX: u32 = 0x477f_e000;
const SUBNORMAL_UNIT: f32 = 1.0 / (1 << 24) as f32;

pub(crate) struct F16;

impl Half for F16 {
    #[inline(always)]
    fn widen(stored: u16) -> f32 {
        let magnitude = i32::from(stored) & 0x7fff;
        let rebias = if magnitude >= 0x7c00 { 2 * REBIAS } else { REBIAS };
        let subnormal = (magnitude as f32 * SUBNORMAL_UNIT).to_bits();
        let bits = if magnitude < 0x400 { subnormal } else { (magnitude << 13) as u32 + rebias };
        f32::from_bits(bits | ((u32::from(stored) & 0x8000) << 16))
    }

    #[inline(always)]
    fn narrow(value: f32, noise: Option<u32>) -> u16 {
        let magnitude = value.abs().to_bits().min(MAX);
        // Adding the smallest normal number lines a subnormal's bits up with a normal one's. The
        // bits that it drops leave a mark, or a value beside a tie would round as the tie.
        let marked = (magnitude | ((magnitude & 0x7ff) + 0x7ff)) & !0x7ff;
        let addend = if noise.is_some() { magnitude } else { marked };
        let subnormal =
            (f32::from_bits(addend) + f32::from_bits(MIN_NORMAL)).to_bits() - MIN_NORMAL;
        let fixed = if magnitude < MIN_NORMAL { subnormal } else { magnitude - REBIAS };
        let to_even = 0xfff + ((fixed >> 13) & 1);
        let rounded = (fixed + noise.map_or(to_even, |noise| noise >> 3)) >> 13;
        (rounded | ((value.to_bits() >> 16) & 0x8000)) as u16
    }
}
