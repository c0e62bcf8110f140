//! Master weights and the moving average. Twin: `shaders/weights.wgsl`.

use super::Half;
use crate::Float;
use crate::rules::math::{HUGE, within};

/// The master copy counts only while it rounds to the 16-bit weight. So it needs no
/// initialising, and a weight that the caller overwrites is not lost.
#[inline(always)]
pub(crate) fn full_weight<H: Half>(stored: u16, master: f32) -> f32 {
    if H::narrow(master, None) == stored { master } else { H::widen(stored) }
}

/// All-zero bits mark an element that has no average yet; a true zero is stored as -0.
#[inline(always)]
pub(crate) fn next_average<T: Float>(old: T, weight: T, share: T) -> T {
    let moved = within(old + share * within(weight - old, HUGE), HUGE);
    let average = if old.has_zero_bits() { weight } else { moved };
    if average.has_zero_bits() { T::of(-0.0) } else { average }
}
