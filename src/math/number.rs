//! Maths that the rules share. Twin: `shaders/common.wgsl`.

use std::ops::{Add, Div, Mul, Neg, Sub};

/// Where values saturate: just under the largest bf16, so that rounding up stays finite.
pub(crate) const HUGE: f64 = 3.38e38;
/// Rules that square a gradient limit it to this first, so the step keeps its usual size.
pub(crate) const SQUARABLE: f64 = 1e18;

/// What a rule computes with: a float, or a vector of them.
pub(crate) trait Number:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    type Scalar: Float;

    fn splat_like(self, value: Self::Scalar) -> Self;
    /// `self + a·b`, fused where that is faster.
    fn add_product(self, a: Self, b: Self) -> Self;
    fn root(self) -> Self;
    fn magnitude(self) -> Self;
    fn at_least(self, floor: Self) -> Self;
    fn at_most(self, ceiling: Self) -> Self;
    /// Zero unless `low < high`.
    fn only_if_less(self, low: Self, high: Self) -> Self;
    fn if_less(self, high: Self, then: Self, otherwise: Self) -> Self;
    /// Tests for +0, as opposed to -0 or anything else.
    fn if_zero_bits(self, then: Self, otherwise: Self) -> Self;

    #[inline(always)]
    fn scalar(value: f64) -> Self::Scalar {
        Self::Scalar::of(value)
    }

    /// Limits the magnitude.
    #[inline(always)]
    fn within(self, limit: Self::Scalar) -> Self {
        self.at_least(self.splat_like(-limit)).at_most(self.splat_like(limit))
    }

    /// −1, 0 or 1.
    #[inline(always)]
    fn sign(self) -> Self {
        let (zero, one) = (self.constant(0.0), self.constant(1.0));
        one.only_if_less(zero, self) - one.only_if_less(self, zero)
    }

    #[inline(always)]
    fn constant(self, value: f64) -> Self {
        self.splat_like(Self::Scalar::of(value))
    }

    #[inline(always)]
    fn plus(self, addend: Self::Scalar) -> Self {
        self + self.splat_like(addend)
    }

    #[inline(always)]
    fn times(self, factor: Self::Scalar) -> Self {
        self * self.splat_like(factor)
    }

    #[inline(always)]
    fn add_scaled(self, x: Self, factor: Self::Scalar) -> Self {
        self.add_product(x, self.splat_like(factor))
    }
}

/// A single number: `f32` on the CPU path, `f64` for the reference.
pub(crate) trait Float: Number<Scalar = Self> + PartialOrd {
    /// The nearest value.
    fn of(value: f64) -> Self;
}

macro_rules! float {
    ($type:ty) => {
        impl Float for $type {
            #[inline(always)]
            fn of(value: f64) -> Self {
                value as $type
            }
        }

        impl Number for $type {
            type Scalar = Self;

            fn splat_like(self, value: Self) -> Self {
                value
            }
            fn add_product(self, a: Self, b: Self) -> Self {
                self + a * b
            }
            #[inline(always)]
            fn root(self) -> Self {
                self.sqrt()
            }
            fn magnitude(self) -> Self {
                self.abs()
            }
            fn at_least(self, floor: Self) -> Self {
                if self < floor { floor } else { self }
            }
            fn at_most(self, ceiling: Self) -> Self {
                if self > ceiling { ceiling } else { self }
            }
            fn only_if_less(self, low: Self, high: Self) -> Self {
                if low < high { self } else { 0.0 }
            }
            fn if_less(self, high: Self, then: Self, otherwise: Self) -> Self {
                if self < high { then } else { otherwise }
            }
            fn if_zero_bits(self, then: Self, otherwise: Self) -> Self {
                if self.to_bits() == 0 { then } else { otherwise }
            }
        }
    };
}
float!(f32);
float!(f64);

/// Takes the new value's share, 1 − β, which keeps its precision in `f32` where β does not.
#[inline(always)]
pub(crate) fn blend<N: Number>(old: N, fresh: N, share: N::Scalar) -> N {
    old.add_scaled(old, -share).add_scaled(fresh, share)
}
