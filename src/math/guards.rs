//! What keeps a rule's results finite. Twin: `shaders/guards.wgsl`.

use super::number::{HUGE, Number, SQUARABLE};

/// Guards are a good part of a step's arithmetic, and ordinary values never need them. So a fast
/// loop first computes with guards that only watch, and computes again with real ones wherever
/// one of them might have acted. A rule calls them in the same way in both cases.
#[derive(Clone, Copy)]
pub(crate) enum Guards<N> {
    Acting,
    /// The sum of the squares of all values that have passed.
    Watching(N),
}

/// Watching guards would not have acted while their sum is below this.
pub(crate) const HARMLESS: f32 = (SQUARABLE * SQUARABLE) as f32;

impl<N: Number> Guards<N> {
    /// Limits the magnitude. `limit` is at least [`SQUARABLE`].
    #[inline(always)]
    pub fn within(&mut self, x: N, limit: f64) -> N {
        match self {
            Self::Acting => x.within(N::scalar(limit)),
            Self::Watching(sum) => {
                *sum = sum.add_product(x, x);
                x
            }
        }
    }

    /// Zero where the divisor is zero, and never more than [`HUGE`].
    #[inline(always)]
    pub fn ratio(&mut self, x: N, divisor: N) -> N {
        let quotient = match self {
            Self::Acting => (x / divisor).only_if_less(x.constant(0.0), divisor),
            Self::Watching(_) => x / divisor,
        };
        self.within(quotient, HUGE)
    }
}
