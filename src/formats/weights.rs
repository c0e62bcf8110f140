//! Master weights and the moving average. Twin: `shaders/weights.wgsl`.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16, u16x16};

use crate::Format;
use crate::rules::math::{Guards, HUGE, Number};
use crate::simd::{LANES, Order, read_padded, write_cut};

/// The master copy counts only while it rounds to the 16-bit weight. So it needs no
/// initialising, and a weight that the caller overwrites is not lost.
#[inline(always)]
pub(crate) fn full_weights<S: Simd>(
    format: Format,
    stored: u16x16<S>,
    master: f32x16<S>,
) -> f32x16<S> {
    let current = format.narrow(Order::Plain, master, None, Guards::Off).simd_eq(stored);
    if current.all_true() {
        return master;
    }
    let (low, high) = current.widen();
    master.simd.combine_mask32x8(low, high).select(master, format.widen(Order::Plain, stored))
}

/// Replaces each master weight that no longer rounds to the `stored` weight by that weight.
pub(crate) fn drop_stale_masters(format: Format, stored: &[u8], masters: &mut [f32]) {
    if format == Format::F32 {
        return;
    }
    let masters = bytemuck::cast_slice_mut::<_, u8>(masters).chunks_mut(4 * LANES);
    dispatch!(Level::new(), simd => for (masters, stored) in masters.zip(stored.chunks(2 * LANES)) {
        let stored = u16x16::load_array(simd, read_padded(stored));
        let full = full_weights(format, stored, f32x16::load_array(simd, read_padded(masters)));
        write_cut(full.to_array(), masters);
    });
}

/// All-zero bits mark an element that has no average yet; a true zero is stored as -0.
#[inline(always)]
pub(crate) fn next_average<N: Number>(old: N, weight: N, share: N::Scalar) -> N {
    let moved = old.add_scaled(Guards::On.within(weight - old, HUGE), share);
    let average = old.if_zero_bits(weight, Guards::On.within(moved, HUGE));
    average.if_zero_bits(old.constant(-0.0), average)
}
