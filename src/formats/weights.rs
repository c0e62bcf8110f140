//! Master weights and the moving average. Twin: `shaders/weights.wgsl`.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16, u16x16, u32x16};

use super::format::Format;
use crate::math::number::{HUGE, Number};
use crate::math::simd::{LANES, Order, read_padded, write_cut};

/// The master copy counts only while it rounds to the 16-bit weight. So it needs no
/// initialising, and a weight that the caller overwrites is not lost.
#[inline(always)]
pub(crate) fn full_weights<S: Simd>(
    format: Format,
    stored: u16x16<S>,
    master: f32x16<S>,
) -> f32x16<S> {
    let current = format.narrow(Order::Plain, master, None, false).simd_eq(stored);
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

/// `old + change`, rounded up or down at random. With a decay near 1 the change is less than half
/// a unit in the last place, and rounding to nearest would drop it in every step.
#[inline(always)]
fn add_unbiased<S: Simd>(old: f32x16<S>, change: f32x16<S>, noise: u32x16<S>) -> f32x16<S> {
    let exponent = old.abs().max(change.abs()).max(2_f32.powi(-100)).to_bits() & 0x7f80_0000;
    let last_place = f32x16::from_bits(exponent - (23 << 23));
    let inverse = f32x16::from_bits(u32x16::splat(old.simd, 277 << 23) - exponent);
    let draw = f32x16::from_bits((noise >> 9) | 1_f32.to_bits()) - 1.0;
    let places = change * inverse;
    let below = places.floor();
    (below + old.constant(1.0).only_if_less(draw, places - below)).mul_add(last_place, old)
}

/// All-zero bits mark an element that has no average yet; a true zero is stored as -0. A weight
/// that is not finite leaves its average as it was.
#[inline(always)]
pub(crate) fn next_average<S: Simd>(
    old: f32x16<S>,
    weight: f32x16<S>,
    share: f32,
    noise: u32x16<S>,
) -> f32x16<S> {
    let moved = add_unbiased(old, (weight - old).within(HUGE as f32) * share, noise);
    let average = old.if_zero_bits(weight, moved.within(HUGE as f32));
    weight.is_finite().select(average.if_zero_bits(old.constant(-0.0), average), old)
}
