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
    let top = (min(max(root_peak, MIN_PEAK), MAX_ROOT).to_bits() + 0x7_ffff) >> 19;
    (top << 20) | ((peak.to_bits() + 0x7ff) >> 11)
}

#[inline(always)]
fn peak(scales: u32) -> f32 {
    f32::from_bits((scales & 0xf_ffff) << 11)
}

#[inline(always)]
pub(crate) fn encode_signed(x: f32, gain: f32, noise: u32) -> u32 {
    let level = min(x.abs() * gain, SIGNED_TOP) + 1.0;
    let code = (level.to_bits().wrapping_add(noise << 3) >> 19).wrapping_sub(ONE_CODE);
    code | ((x.to_bits() >> 24) & 0x80)
}

#[inline(always)]
pub(crate) fn decode_signed(code: u8, scales: u32) -> f32 {
    let code = u32::from(code);
    let level = f32::from_bits(((code & 0x7f) + ONE_CODE) << 19);
    let magnitude = (level - 1.0) * (peak(scales) * (1.0 / SIGNED_TOP));
    f32::from_bits(magnitude.to_bits() | ((code & 0x80) << 24))
}

#[inline(always)]
pub(crate) fn encode_root(root: f32, scales: u32, noise: u32) -> u32 {
    let level = root.to_bits().wrapping_add(noise << 3) >> 19;
    // A zero root is below every top, so only the floor decides whether it gets code 0.
    let floor = root.to_bits().min(1) as i32;
    (level as i32 + (255 - (scales >> 20) as i32)).max(floor).min(255) as u32
}

#[inline(always)]
pub(crate) fn decode_root(code: u8, scales: u32) -> f32 {
    let bits = (u32::from(code) + (scales >> 20)).wrapping_sub(255) << 19;
    f32::from_bits(if code == 0 { 0 } else { bits })
}

/// One moment of each kind. `second` is empty for rules with one moment.
pub(crate) struct Moments<S> {
    pub first: S,
    pub second: S,
}

/// An element's first and second moment.
#[inline(always)]
pub(crate) fn decode_moments(first: u8, second: Option<u8>, scales: u32) -> (f32, f32) {
    let signed = decode_signed(first, scales);
    let Some(root) = second.map(|code| decode_root(code, scales)) else { return (signed, 0.0) };
    (signed * root, root * root)
}

/// Decodes whole blocks.
#[inline(always)]
pub(crate) fn decode(codes: Moments<&[u8]>, scales: &[u32], values: Moments<&mut [f32]>) {
    let firsts =
        codes.first.as_chunks::<BLOCK>().0.iter().zip(values.first.as_chunks_mut::<BLOCK>().0);
    let mut seconds =
        codes.second.as_chunks::<BLOCK>().0.iter().zip(values.second.as_chunks_mut::<BLOCK>().0);
    for ((first_codes, first), &scales) in firsts.zip(scales) {
        match seconds.next() {
            Some((codes, second)) => {
                for i in 0..BLOCK {
                    (first[i], second[i]) = decode_moments(first_codes[i], Some(codes[i]), scales);
                }
            }
            None => *first = first_codes.map(|code| decode_signed(code, scales)),
        }
    }
}

/// The most quads that an [`Encoder`] holds.
pub(crate) const QUADS: usize = 256;
const BLOCK_QUADS: usize = BLOCK / 4;

/// Moments that wait for their blocks' scales.
///
/// Like the shader, it works on quads, whose four codes make one word. Each position in a quad
/// has its own array, so that loops over quads vectorise without shuffles.
#[repr(C, align(64))]
pub(crate) struct Encoder {
    coded: [[f32; QUADS]; 4],
    roots: [[f32; QUADS]; 4],
    /// Each quad's largest magnitudes, as bits, where a maximum vectorises.
    peaks: [[u32; QUADS]; 2],
    /// Each quad's copy of its block's scales.
    pub scales: [u32; QUADS],
}

impl Encoder {
    pub fn new() -> Self {
        let zeros = [[0.0; QUADS]; 4];
        Self { coded: zeros, roots: zeros, peaks: [[0; QUADS]; 2], scales: [0; QUADS] }
    }

    #[inline(always)]
    pub fn spread(&mut self, scales: &[u32]) {
        for (copies, &word) in self.scales.as_chunks_mut::<BLOCK_QUADS>().0.iter_mut().zip(scales) {
            *copies = [word; BLOCK_QUADS];
        }
    }

    #[inline(always)]
    pub fn put(&mut self, quad: usize, first: [f32; 4], second: Option<[f32; 4]>) {
        let (mut peak, mut root_peak) = (0, 0);
        for lane in 0..4 {
            let mut coded = first[lane];
            if let Some(second) = second {
                let root = second[lane].sqrt();
                coded = ratio(coded, root);
                self.roots[lane][quad] = root;
                root_peak = root.to_bits().max(root_peak);
            }
            self.coded[lane][quad] = coded;
            peak = coded.abs().to_bits().max(peak);
        }
        (self.peaks[0][quad], self.peaks[1][quad]) = (peak, root_peak);
    }

    /// Encodes what was put, which must be as many whole blocks as there are `scales`.
    #[inline(always)]
    pub fn finish(
        &mut self,
        mut noise: impl FnMut() -> Draw,
        first: &mut [u8],
        second: &mut [u8],
        all_scales: &mut [u32],
    ) {
        let holds_ratio = !second.is_empty();
        for (block, word) in all_scales.iter_mut().enumerate() {
            let largest = |peaks: &[u32; QUADS]| {
                f32::from_bits(
                    peaks.as_chunks::<BLOCK_QUADS>().0[block].into_iter().fold(0, u32::max),
                )
            };
            // Otherwise the compiler vectorises across blocks, one scalar load at a time.
            *word = std::hint::black_box(scales(
                largest(&self.peaks[0]),
                largest(&self.peaks[1]),
                holds_ratio,
            ));
        }
        self.spread(all_scales);
        let (first, second) = (first.as_chunks_mut::<4>().0, second.as_chunks_mut::<4>().0);
        if holds_ratio {
            for (quad, (first, second)) in (0..QUADS).zip(first.iter_mut().zip(second)) {
                (*first, *second) = self.encode_quad(quad, &mut noise);
            }
        } else {
            for (quad, first) in (0..QUADS).zip(first) {
                *first = self.encode_quad(quad, &mut noise).0;
            }
        }
    }

    #[inline(always)]
    fn encode_quad(&self, quad: usize, noise: &mut impl FnMut() -> Draw) -> ([u8; 4], [u8; 4]) {
        let scales = self.scales[quad];
        let gain = SIGNED_TOP / peak(scales);
        let (mut first, mut second) = (0, 0);
        for lane in 0..4 {
            let draw = noise();
            first |= encode_signed(self.coded[lane][quad], gain, draw.first()) << (8 * lane);
            second |= encode_root(self.roots[lane][quad], scales, draw.second()) << (8 * lane);
        }
        (first.to_le_bytes(), second.to_le_bytes())
    }

    /// Encodes any number of whole blocks.
    #[inline(always)]
    pub fn encode(
        &mut self,
        values: Moments<&[f32]>,
        mut noise: impl FnMut() -> Draw,
        codes: Moments<&mut [u8]>,
        scales: &mut [u32],
    ) {
        let mut seconds = values.second.chunks(4 * QUADS).zip(codes.second.chunks_mut(4 * QUADS));
        let firsts = values.first.chunks(4 * QUADS).zip(codes.first.chunks_mut(4 * QUADS));
        for ((first, first_codes), scales) in firsts.zip(scales.chunks_mut(QUADS / BLOCK_QUADS)) {
            let (second, second_codes) = seconds.next().unwrap_or_default();
            let (first, second) = (first.as_chunks::<4>().0, second.as_chunks::<4>().0);
            if second.is_empty() {
                for (quad, first) in (0..QUADS).zip(first) {
                    self.put(quad, *first, None);
                }
            } else {
                for (quad, (first, second)) in (0..QUADS).zip(first.iter().zip(second)) {
                    self.put(quad, *first, Some(*second));
                }
            }
            self.finish(&mut noise, first_codes, second_codes, scales);
        }
    }
}
