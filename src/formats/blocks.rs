//! Takes whole blocks to and from [8-bit codes](super::int8). Twin: `shaders/state/blocks.wgsl`.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x4, f32x16, u8x16, u16x16, u32x16};

use super::int8;
use super::int8::{BLOCK, SignedCode};
use crate::math::noise::Draw;
use crate::math::number::Number;
use crate::math::simd::{LANES, Order};

/// The most elements that a [`Coder`] holds. It then fits the L1 cache.
pub(crate) const TILE: usize = 1024;
const BLOCKS: usize = TILE / BLOCK;
const VECTORS: usize = TILE / LANES;

/// One moment of each kind. `second` is empty for rules with one moment.
pub(crate) struct Moments<S> {
    pub first: S,
    pub second: S,
}

/// Decodes a tile's vectors, and holds new ones until their blocks' scales are known.
#[derive(bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Coder {
    signed: [[f32; LANES]; VECTORS],
    noise: [[u32; LANES]; VECTORS],
    root_levels: [[u16; LANES]; VECTORS],
    /// For each vector, four magnitudes among which is its largest: signed values, then roots.
    peaks: [[[f32; 4]; VECTORS]; 2],
    /// From each block's old scales after `open`, and from its new ones in `finish`.
    factors: [f32; BLOCKS],
    bottoms: [u16; BLOCKS],
}

#[cfg_attr(optimized, inline(always))]
fn four_peaks<S: Simd>(magnitudes: f32x16<S>) -> [f32; 4] {
    let (low, high) = magnitudes.split();
    let (low, high) = low.max(high).split();
    low.max(high).to_array()
}

/// The larger of each two neighbours.
#[cfg_attr(optimized, inline(always))]
fn pair_peaks<S: Simd>(a: f32x4<S>, b: f32x4<S>) -> f32x4<S> {
    a.unzip_low(b).max(a.unzip_high(b))
}

/// The peaks of four blocks, which share the shuffles.
#[cfg_attr(optimized, inline(always))]
fn block_peaks<S: Simd>(simd: S, peaks: &[[f32; 4]; 8]) -> [f32; 4] {
    let mut blocks = [f32x4::splat(simd, 0.0); 4];
    for (block, [low, high]) in blocks.iter_mut().zip(peaks.as_chunks().0) {
        *block = f32x4::load_array(simd, *low).max(*high);
    }
    pair_peaks(pair_peaks(blocks[0], blocks[1]), pair_peaks(blocks[2], blocks[3])).to_array()
}

impl Coder {
    pub fn new() -> Self {
        bytemuck::Zeroable::zeroed()
    }

    /// Prepares to decode a tile with these scales.
    #[inline]
    pub fn open(&mut self, code: SignedCode, scales: &[u32]) {
        for (block, &scales) in (0..BLOCKS).zip(scales) {
            (self.factors[block], self.bottoms[block]) = (code.unit(scales), int8::bottom(scales));
        }
    }

    /// The moments of the tile's vector number `vector`.
    #[cfg_attr(optimized, inline(always))]
    pub fn get<S: Simd>(
        &self,
        order: Order,
        code: SignedCode,
        vector: usize,
        first: u8x16<S>,
        second: Option<u8x16<S>>,
    ) -> (f32x16<S>, f32x16<S>) {
        let block = vector % VECTORS * LANES / BLOCK;
        let mut roots = None;
        if let Some(codes) = second {
            roots = Some(int8::decode_root(codes, self.bottoms[block]));
        }
        int8::decode_moments(order, code, first, roots, self.factors[block])
    }

    #[cfg_attr(optimized, inline(always))]
    pub fn put<S: Simd>(
        &mut self,
        order: Order,
        vector: usize,
        first: f32x16<S>,
        second: Option<f32x16<S>>,
        draw: Draw<S>,
    ) {
        let (vector, mut signed) = (vector % VECTORS, first);
        if let Some(second) = second {
            let root = second.sqrt();
            signed = (first / root).only_if_less(root.constant(0.0), root);
            self.root_levels[vector] = int8::root_level(order, root, draw.upper()).to_array();
            self.peaks[1][vector] = four_peaks(root);
        }
        (self.signed[vector], self.noise[vector]) = (signed.to_array(), draw.lower().to_array());
        self.peaks[0][vector] = four_peaks(signed.abs());
    }

    /// Encodes what was put, which must be as many whole blocks as there are `scales`.
    #[cfg_attr(optimized, inline(always))]
    pub fn finish<S: Simd>(
        &mut self,
        simd: S,
        order: Order,
        code: SignedCode,
        codes: Moments<&mut [u8]>,
        scales: &mut [u32],
    ) {
        let holds_ratio = !codes.second.is_empty();
        let mut peaks = [[[0.0; 4]; BLOCKS / 4]; 2];
        for (peaks, of_vectors) in
            peaks.iter_mut().zip(&self.peaks).take(1 + usize::from(holds_ratio))
        {
            for (peaks, of_vectors) in
                peaks.iter_mut().zip(of_vectors.as_chunks().0).take(scales.len().div_ceil(4))
            {
                *peaks = block_peaks(simd, of_vectors);
            }
        }
        for (block, word) in (0..BLOCKS).zip(scales) {
            *word = int8::scales(
                peaks[0].as_flattened()[block],
                peaks[1].as_flattened()[block],
                holds_ratio,
            );
            (self.factors[block], self.bottoms[block]) = (code.gain(*word), int8::bottom(*word));
        }
        for (vector, codes) in (0..VECTORS).zip(codes.first.as_chunks_mut().0) {
            let signed = f32x16::load_array(simd, self.signed[vector]);
            let noise = u32x16::load_array(simd, self.noise[vector]);
            let gain = self.factors[vector * LANES / BLOCK];
            *codes = int8::encode_signed(order, code, signed, gain, noise).to_array();
        }
        for (vector, codes) in (0..VECTORS).zip(codes.second.as_chunks_mut().0) {
            let level = u16x16::load_array(simd, self.root_levels[vector]);
            *codes = int8::encode_root(level, self.bottoms[vector * LANES / BLOCK]).to_array();
        }
    }
}

/// The first and second moments of whole blocks.
pub(crate) fn decode(code: SignedCode, codes: Moments<&[u8]>, scales: &[u8]) -> [Vec<f32>; 2] {
    let (mut first, mut second) = (vec![0.0; codes.first.len()], vec![0.0; codes.second.len()]);
    let (scales, mut coder) = (bytemuck::pod_collect_to_vec::<_, u32>(scales), Coder::new());
    let (first_codes, second_codes) = (codes.first.as_chunks().0, codes.second.as_chunks().0);
    dispatch!(Level::new(), simd => for (vector, &signed) in first_codes.iter().enumerate() {
        if vector % VECTORS == 0 {
            coder.open(code, &scales[vector * LANES / BLOCK..]);
        }
        let roots = second_codes.get(vector).map(|&codes| codes.simd_into(simd));
        let moments = coder.get(Order::Plain, code, vector, u8x16::load_array(simd, signed), roots);
        first.as_chunks_mut().0[vector] = moments.0.to_array();
        if let Some(second) = second.as_chunks_mut().0.get_mut(vector) {
            *second = moments.1.to_array();
        }
    });
    [first, second]
}

/// Encodes whole blocks, rounding to nearest.
pub(crate) fn encode(
    code: SignedCode,
    values: Moments<&[f32]>,
    codes: Moments<&mut [u8]>,
    scales: &mut [u32],
) {
    let mut coder = Coder::new();
    let mut seconds = values.second.chunks(TILE).zip(codes.second.chunks_mut(TILE));
    let firsts = values.first.chunks(TILE).zip(codes.first.chunks_mut(TILE));
    for ((first, first_codes), scales) in firsts.zip(scales.chunks_mut(BLOCKS)) {
        let (second, second_codes) = seconds.next().unwrap_or_default();
        let (first, second) = (first.as_chunks().0, second.as_chunks().0);
        let codes = Moments { first: first_codes, second: second_codes };
        dispatch!(Level::new(), simd => {
            for (vector, &first) in first.iter().enumerate() {
                let first = f32x16::load_array(simd, first);
                let second = second.get(vector).map(|&values| f32x16::load_array(simd, values));
                coder.put(Order::Plain, vector, first, second, Draw::middle(simd));
            }
            coder.finish(simd, Order::Plain, code, codes, scales);
        });
    }
}
