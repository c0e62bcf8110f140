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

use super::noise::Draw;
use crate::rules::math::{max, min, ratio};

pub(crate) const BLOCK: usize = 32;

const ONE_CODE: u32 = 0x7f0;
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
    let peak = min(max(first_peak, MIN_PEAK), if holds_ratio { MAX_RATIO } else { MAX_PEAK });
    let top = (min(root_peak, MAX_ROOT).to_bits() + 0x7_ffff) >> 19;
    (top << 20) | ((peak.to_bits() + 0x7ff) >> 11)
}

#[inline(always)]
fn peak(scales: u32) -> f32 {
    f32::from_bits((scales & 0xf_ffff) << 11)
}

#[inline(always)]
pub(crate) fn encode_signed(x: f32, gain: f32, noise: u32) -> u8 {
    let level = min(x.abs() * gain, SIGNED_TOP) + 1.0;
    let code = (level.to_bits().wrapping_add(noise << 3) >> 19).wrapping_sub(ONE_CODE);
    (code | ((x.to_bits() >> 24) & 0x80)) as u8
}

#[inline(always)]
pub(crate) fn decode_signed(code: u8, scales: u32) -> f32 {
    let code = u32::from(code);
    let level = f32::from_bits(((code & 0x7f) + ONE_CODE) << 19);
    let magnitude = (level - 1.0) * (peak(scales) * (1.0 / SIGNED_TOP));
    f32::from_bits(magnitude.to_bits() | ((code & 0x80) << 24))
}

#[inline(always)]
pub(crate) fn encode_root(root: f32, scales: u32, noise: u32) -> u8 {
    let level = root.to_bits().wrapping_add(noise << 3) >> 19;
    let code = (level as i32 + (255 - (scales >> 20) as i32)).clamp(1, 255);
    if root == 0.0 { 0 } else { code as u8 }
}

#[inline(always)]
pub(crate) fn decode_root(code: u8, scales: u32) -> f32 {
    let bits = (u32::from(code) + (scales >> 20)).wrapping_sub(255) << 19;
    f32::from_bits(if code == 0 { 0 } else { bits })
}

/// A run of whole blocks. `second` is empty for rules with one moment.
pub(crate) struct Moments<S> {
    pub first: S,
    pub second: S,
}

#[inline(always)]
pub(crate) fn decode(codes: Moments<&[u8]>, scales: &[u32], values: Moments<&mut [f32]>) {
    let firsts =
        codes.first.as_chunks::<BLOCK>().0.iter().zip(values.first.as_chunks_mut::<BLOCK>().0);
    let mut seconds =
        codes.second.as_chunks::<BLOCK>().0.iter().zip(values.second.as_chunks_mut::<BLOCK>().0);
    for ((first_codes, first), &scales) in firsts.zip(scales) {
        match seconds.next() {
            Some((second_codes, second)) => {
                for i in 0..BLOCK {
                    let root = decode_root(second_codes[i], scales);
                    first[i] = decode_signed(first_codes[i], scales) * root;
                    second[i] = root * root;
                }
            }
            None => *first = first_codes.map(|code| decode_signed(code, scales)),
        }
    }
}

/// On the bits, where a maximum vectorises.
#[inline(always)]
fn largest_magnitude(values: &[f32; BLOCK]) -> f32 {
    f32::from_bits(values.iter().fold(0, |peak, value| peak.max(value.abs().to_bits())))
}

/// Uses `values` as scratch space.
#[inline(always)]
pub(crate) fn encode(
    values: Moments<&mut [f32]>,
    mut noise: impl FnMut() -> Draw,
    codes: Moments<&mut [u8]>,
    all_scales: &mut [u32],
) {
    let holds_ratio = !codes.second.is_empty();
    if holds_ratio {
        for (first, second) in values.first.iter_mut().zip(&mut *values.second) {
            *second = second.sqrt();
            *first = ratio(*first, *second);
        }
    }
    let (coded, roots) =
        (values.first.as_chunks::<BLOCK>().0, values.second.as_chunks::<BLOCK>().0);
    for (block, (word, coded)) in all_scales.iter_mut().zip(coded).enumerate() {
        let root_peak = if holds_ratio { largest_magnitude(&roots[block]) } else { 0.0 };
        *word = scales(largest_magnitude(coded), root_peak, holds_ratio);
    }
    let firsts = coded.iter().zip(codes.first.as_chunks_mut::<BLOCK>().0);
    let mut seconds = roots.iter().zip(codes.second.as_chunks_mut::<BLOCK>().0);
    for ((coded, first_codes), &scales) in firsts.zip(&*all_scales) {
        let gain = SIGNED_TOP / peak(scales);
        match seconds.next() {
            Some((roots, second_codes)) => {
                for i in 0..BLOCK {
                    let noise = noise();
                    first_codes[i] = encode_signed(coded[i], gain, noise.first());
                    second_codes[i] = encode_root(roots[i], scales, noise.second());
                }
            }
            None => {
                for i in 0..BLOCK {
                    first_codes[i] = encode_signed(coded[i], gain, noise().first());
                }
            }
        }
    }
}
