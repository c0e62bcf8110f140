//! Reads and writes the same sixteen elements in each of a tile's arrays.

use bytemuck::Pod;
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, mask32x16, u8x16, u16x16, u32x16};

use super::prefetch::prefetch;
use crate::formats::format::Format;
use crate::formats::weights::full_weights;
use crate::math::simd::{LANES, Order, read_padded, write_cut};

/// If `GUARDED`, the arrays may end within it, and any value may be stored.
#[derive(Clone, Copy)]
pub(super) struct Vector<S, const GUARDED: bool> {
    pub simd: S,
    /// Counted in vectors.
    pub index: usize,
    /// How many vectors beyond each read to ask for.
    pub ahead: usize,
}

impl<S: Simd, const GUARDED: bool> Vector<S, GUARDED> {
    #[cfg_attr(optimized, inline(always))]
    fn read<E: Pod, const SIZE: usize>(self, array: &[u8]) -> [E; LANES] {
        prefetch(array.as_ptr().wrapping_add((self.index + self.ahead) * SIZE));
        if GUARDED {
            return read_padded(array.get(self.index * SIZE..).unwrap_or_default());
        }
        bytemuck::cast(array.as_chunks::<SIZE>().0[self.index])
    }

    #[cfg_attr(optimized, inline(always))]
    fn write<E: Pod, const SIZE: usize>(self, array: &mut [u8], values: [E; LANES]) {
        if GUARDED {
            return write_cut(values, array.get_mut(self.index * SIZE..).unwrap_or_default());
        }
        array.as_chunks_mut::<SIZE>().0[self.index] = bytemuck::cast(values);
    }

    #[cfg_attr(optimized, inline(always))]
    pub fn codes(self, array: &[u8]) -> u8x16<S> {
        u8x16::load_array(self.simd, self.read::<_, 16>(array))
    }

    #[cfg_attr(optimized, inline(always))]
    fn halves(self, array: &[u8]) -> u16x16<S> {
        u16x16::load_array(self.simd, self.read::<_, 32>(array))
    }

    #[cfg_attr(optimized, inline(always))]
    pub fn wide(self, array: &[u8]) -> f32x16<S> {
        f32x16::load_array(self.simd, self.read::<_, 64>(array))
    }

    #[cfg_attr(optimized, inline(always))]
    pub fn load(self, format: Format, order: Order, array: &[u8]) -> f32x16<S> {
        if format == Format::F32 {
            self.wide(array)
        } else {
            format.widen(order, self.halves(array))
        }
    }

    #[cfg_attr(optimized, inline(always))]
    pub fn load_weights(
        self,
        format: Format,
        order: Order,
        weights: &[u8],
        master: Option<&[u8]>,
    ) -> f32x16<S> {
        let Some(master) = master else { return self.load(format, order, weights) };
        full_weights(format, self.halves(weights), self.wide(master))
    }

    /// Lanes outside `only` keep their bits.
    #[cfg_attr(optimized, inline(always))]
    pub fn store_wide(self, array: &mut [u8], mut values: f32x16<S>, only: Option<mask32x16<S>>) {
        if let Some(only) = only {
            values = only.select(values, self.wide(array));
        }
        self.write::<_, 64>(array, values.to_array());
    }

    #[cfg_attr(optimized, inline(always))]
    pub fn store(
        self,
        format: Format,
        order: Order,
        array: &mut [u8],
        values: f32x16<S>,
        noise: Option<u32x16<S>>,
        only: Option<mask32x16<S>>,
    ) {
        if format == Format::F32 {
            return self.store_wide(array, values, only);
        }
        let mut stored = format.narrow(order, values, noise, GUARDED);
        if let Some(only) = only {
            let only = order.gather(only.to_vector().cast_unsigned());
            stored = (stored & only) | (self.halves(array) & !only);
        }
        self.write::<_, 32>(array, stored.to_array());
    }
}
