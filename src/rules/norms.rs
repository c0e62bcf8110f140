//! Steps whose length depends on norms over the whole tensor. Twin: `shaders/norms.wgsl`.
//!
//! The first two scalars of such a rule are its rate and its decay, and it ends in [`step_along`].
//! A backend first *surveys* the tensor: it applies the rule with both set to 1, which leaves the
//! direction in the place of the weight, and stores nothing. The rule then turns the sizes of the
//! weights and of the direction into a factor on its rate.

use super::declaration::{MAX_SCALARS, Step};
use crate::math::guards::Guards;
use crate::math::number::{Float, HUGE, Number, SQUARABLE};

/// A larger value counts as this in a norm, so that the sum over any tensor fits an f32.
pub(crate) const NORMABLE: f64 = 1e14;

/// The scalars for a survey.
pub(crate) fn surveying<T: Float>([_, _, third, fourth]: [T; MAX_SCALARS]) -> [T; MAX_SCALARS] {
    [T::of(1.0), T::of(1.0), third, fourth]
}

/// The rate once the tensor's factor is known.
pub(crate) fn rescaled(rate: f64, factor: f64) -> f64 {
    (rate * factor).min(SQUARABLE)
}

/// The new weight.
#[inline(always)]
pub(super) fn step_along<N: Number>(
    step: &Step<N::Scalar>,
    guards: &mut Guards<N>,
    column: N,
    direction: N,
    weight: N,
) -> N {
    let [rate, decay, ..] = step.scalars;
    let change = guards.within(column.times(rate) * direction, HUGE);
    weight.add_product(weight, column.times(-decay)) - change
}
