//! Weights to evaluate with that are not the ones that train. Twin: `shaders/evaluation.wgsl`.
//!
//! A rule that has them keeps a second set of weights in its state, the *iterate*. The evaluation
//! weights lie on the line through both.

use crate::math::number::{HUGE, Number};

/// An iterate starts at the weights, which are not known when its memory is zeroed, or when a
/// hidden or fresh row first trains. So zero means that it has not started, and one that comes
/// closer to zero than this is stored as this.
const LEAST: f64 = 1.0 / (1_u128 << 120) as f64;

/// The iterate that `stored` stands for.
#[inline(always)]
pub(super) fn iterate<N: Number>(stored: N, weight: N) -> N {
    stored.magnitude().if_less(stored.constant(LEAST), weight, stored)
}

/// What to store for an iterate that has started.
#[inline(always)]
pub(super) fn marked<N: Number>(value: N) -> N {
    iterate(value, value.constant(LEAST))
}

/// How a rule's evaluation weights follow from its state.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Evaluation {
    /// The iterate's place in the rule's state. It is kept in f32.
    pub slot: usize,
    /// How far from the weights towards the iterate they lie.
    pub share: f64,
}

impl Evaluation {
    /// The result's magnitude is at most `limit`.
    #[inline(always)]
    pub fn weight<N: Number>(self, weight: N, stored: N, limit: N::Scalar) -> N {
        let gap = (iterate(stored, weight) - weight).within(N::scalar(HUGE));
        weight.add_scaled(gap, N::scalar(self.share)).within(limit)
    }
}
