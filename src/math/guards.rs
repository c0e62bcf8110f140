//! What keeps results finite. Twin: `shaders/guards.wgsl`.

use super::number::{HUGE, Number};

/// What keeps a rule's results finite. The CPU path first tries without, which saves a sixth of
/// the arithmetic, and repeats with them wherever a result comes out large or NaN.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Guards {
    On,
    Off,
}

impl Guards {
    #[inline(always)]
    pub fn within<N: Number>(self, x: N, limit: f64) -> N {
        if self == Self::Off {
            x
        } else {
            x.at_least(x.constant(-limit)).at_most(x.constant(limit))
        }
    }

    /// Zero where the divisor is zero, and never more than [`HUGE`].
    #[inline(always)]
    pub fn ratio<N: Number>(self, x: N, divisor: N) -> N {
        let quotient = x / divisor;
        if self == Self::Off {
            return quotient;
        }
        self.within(quotient.only_if_less(x.constant(0.0), divisor), HUGE)
    }
}
