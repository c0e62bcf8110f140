//! Sixteen elements at a time, on whichever instruction set the CPU has.
//!
//! Functions that take vectors are always inlined, so that they are compiled with the instruction
//! set of the `dispatch!` that reaches them. For the large ones, `build.rs` has an exception.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i16x16, i32x16, u16x16, u32x8, u32x16};

use super::number::Number;

pub(crate) const LANES: usize = 16;

/// Which element each lane holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    /// As in memory.
    Plain,
    /// The even elements, then the odd ones. Two 16-bit values then part and join by shifts and
    /// masks instead of shuffles. Arrays of f32 and f16 always come in the plain order.
    Pairs,
}

impl Order {
    #[inline(always)]
    pub fn elements<S: Simd>(self, simd: S) -> u32x16<S> {
        match self {
            Self::Plain => [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15].simd_into(simd),
            Self::Pairs => [0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15].simd_into(simd),
        }
    }

    /// Puts each element in the upper half of its lane.
    #[inline(always)]
    pub fn spread<S: Simd>(self, halves: u16x16<S>) -> u32x16<S> {
        match self {
            Self::Plain => {
                let (low, high) = halves.widen();
                low.combine(high) << 16
            }
            Self::Pairs => {
                let words: u32x8<S> = halves.bitcast();
                (words << 16).combine(words & 0xffff_0000)
            }
        }
    }

    /// The upper half of each lane, as in memory.
    #[inline(always)]
    pub fn gather<S: Simd>(self, lanes: u32x16<S>) -> u16x16<S> {
        match self {
            Self::Plain => {
                let (low, high) = (lanes.bitcast::<i32x16<S>>() >> 16).split();
                let halves: i16x16<S> = low.saturating_narrow(high);
                halves.bitcast()
            }
            Self::Pairs => {
                let (even, odd) = lanes.split();
                ((even >> 16) | (odd & 0xffff_0000)).bitcast()
            }
        }
    }
}

/// The first sixteen of the values in `bytes`, with zeros for any that are missing.
#[inline(always)]
pub(crate) fn read_padded<E: bytemuck::Pod>(bytes: &[u8]) -> [E; LANES] {
    if let Some(whole) = bytes.get(..size_of::<[E; LANES]>()) {
        return bytemuck::pod_read_unaligned(whole);
    }
    let mut values = [E::zeroed(); LANES];
    bytemuck::bytes_of_mut(&mut values)[..bytes.len()].copy_from_slice(bytes);
    values
}

/// Writes as many of the values as fit.
#[inline(always)]
pub(crate) fn write_cut<E: bytemuck::Pod>(values: [E; LANES], bytes: &mut [u8]) {
    let source = bytemuck::bytes_of(&values);
    match bytes.get_mut(..source.len()) {
        Some(whole) => whole.copy_from_slice(source),
        None => bytes.copy_from_slice(&source[..bytes.len()]),
    }
}

impl<S: Simd> Number for f32x16<S> {
    type Scalar = f32;

    #[inline(always)]
    fn splat_like(self, value: f32) -> Self {
        Self::splat(self.simd, value)
    }
    #[inline(always)]
    fn add_product(self, a: Self, b: Self) -> Self {
        a.mul_add(b, self)
    }
    #[inline(always)]
    fn root(self) -> Self {
        self.sqrt()
    }
    #[inline(always)]
    fn magnitude(self) -> Self {
        self.abs()
    }
    // In this order x86 passes a NaN on, as other CPUs do.
    #[inline(always)]
    fn at_least(self, floor: Self) -> Self {
        floor.max(self)
    }
    #[inline(always)]
    fn at_most(self, ceiling: Self) -> Self {
        ceiling.min(self)
    }
    #[inline(always)]
    fn only_if_less(self, low: Self, high: Self) -> Self {
        Self::from_bits(self.to_bits() & low.simd_lt(high).to_vector().cast_unsigned())
    }
    #[inline(always)]
    fn if_less(self, high: Self, then: Self, otherwise: Self) -> Self {
        self.simd_lt(high).select(then, otherwise)
    }
    #[inline(always)]
    fn if_zero_bits(self, then: Self, otherwise: Self) -> Self {
        self.to_bits().simd_eq(0).select(then, otherwise)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use fearless_simd::{Level, dispatch};

    use super::*;

    /// Every instruction set that this CPU has, the widest first.
    pub fn levels() -> Vec<Level> {
        let mut levels = vec![Level::new()];
        #[cfg(target_arch = "x86_64")]
        {
            levels.extend(levels[0].as_avx512().and(levels[0].as_avx2()).map(Level::Avx2));
            levels.extend(levels[0].as_sse4_2().map(Level::Sse4_2));
            levels.push(Level::baseline());
        }
        levels
    }

    #[test]
    fn each_lane_holds_the_element_that_its_order_says() {
        let halves: [u16; LANES] = std::array::from_fn(|element| 0x1111 * element as u16);
        for (level, order) in
            levels().into_iter().flat_map(|at| [(at, Order::Plain), (at, Order::Pairs)])
        {
            dispatch!(level, simd => {
                let lanes = order.spread(u16x16::load_array(simd, halves));
                assert_eq!(*lanes, *(order.elements(simd) * 0x1111_0000));
                assert_eq!(*order.gather(lanes | 0xffff), halves);
            });
        }
    }
}
