//! Maths that the rules share. Twin: `shaders/common.wgsl`.

use std::ops::{Add, Div, Mul, Neg, Sub};

/// Where values saturate: just under the largest bf16, so that rounding up stays finite.
pub(crate) const HUGE: f64 = 3.38e38;
/// Rules that square a gradient limit it to this first, so the step keeps its usual size.
pub(crate) const SQUARABLE: f64 = 1e18;

/// The arithmetic of the CPU side: `f32` for speed, `f64` for the reference.
pub trait Float:
    bytemuck::Pod
    + Send
    + Sync
    + PartialOrd
    + Into<f64>
    + From<f32>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    /// The unsigned integer of the same size.
    type Bits: bytemuck::Pod + Ord;

    /// The nearest value.
    fn of(value: f64) -> Self;
    /// The nearest `f32`.
    fn to_f32(self) -> f32;
    /// The square root.
    fn sqrt(self) -> Self;
    /// The magnitude.
    fn abs(self) -> Self;
    /// Whether this is +0, as opposed to -0 or anything else.
    fn has_zero_bits(self) -> bool;
    /// The bits without the sign. They order like magnitudes, with NaN above all.
    fn magnitude_bits(self) -> Self::Bits;
}

macro_rules! float {
    ($type:ty, $bits:ty) => {
        impl Float for $type {
            type Bits = $bits;

            #[inline(always)]
            fn of(value: f64) -> Self {
                value as $type
            }
            #[inline(always)]
            fn to_f32(self) -> f32 {
                self as f32
            }
            #[inline(always)]
            fn sqrt(self) -> Self {
                <$type>::sqrt(self)
            }
            #[inline(always)]
            fn abs(self) -> Self {
                <$type>::abs(self)
            }
            #[inline(always)]
            fn has_zero_bits(self) -> bool {
                self.to_bits() == 0
            }
            #[inline(always)]
            fn magnitude_bits(self) -> $bits {
                self.abs().to_bits()
            }
        }
    };
}
float!(f32, u32);
float!(f64, u64);

// Unlike `f32::max` and `f32::min`, these two compile to one instruction.
#[inline(always)]
pub(crate) fn max<T: PartialOrd>(x: T, floor: T) -> T {
    if x < floor { floor } else { x }
}

#[inline(always)]
pub(crate) fn min<T: PartialOrd>(x: T, ceiling: T) -> T {
    if x > ceiling { ceiling } else { x }
}

#[inline(always)]
pub(crate) fn within<T: Float>(x: T, limit: f64) -> T {
    min(max(x, T::of(-limit)), T::of(limit))
}

/// Takes the new value's share, 1 − β, which keeps its precision in `f32` where β does not.
#[inline(always)]
pub(crate) fn blend<T: Float>(old: T, fresh: T, share: T) -> T {
    (old - share * old) + share * fresh
}

/// Zero where the divisor is zero.
#[inline(always)]
pub(crate) fn ratio<T: Float>(x: T, divisor: T) -> T {
    let quotient = x / divisor;
    if divisor > T::of(0.0) { quotient } else { T::of(0.0) }
}
