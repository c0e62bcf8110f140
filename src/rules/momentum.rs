use serde::{Deserialize, Serialize};

use super::declaration::{Kernel, Options, Spec, StateArray, Step, Tick, Values, padded};
use crate::check;
use crate::check::Checked;
use crate::math::guards::Guards;
use crate::math::number::{Number, blend};

/// Momentum in its averaged form. For PyTorch's form, which sums gradients and so takes steps
/// 1/(1 − β) times as long, use [`Sgd`](crate::Sgd).
///
/// ```text
/// b ← beta·b + (1 − beta)·g      (from zero)
/// w ← w − lr·b
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Momentum {
    /// The learning rate. Default 1e-3.
    pub lr: f64,
    /// How much of the velocity a step keeps. Default 0.9.
    pub beta: f64,
    /// Climb the gradient instead of descending it.
    pub maximize: bool,
}

impl Default for Momentum {
    fn default() -> Self {
        Self { lr: 1e-3, beta: 0.9, maximize: false }
    }
}

impl Options for Momentum {
    type Kernel = Self;

    fn spec(&self) -> Spec {
        Spec::new(self.lr, self.maximize, &[1.0 - self.beta])
    }

    fn check(&self) -> Checked {
        check::beta("beta", self.beta)
    }

    fn variants() -> Vec<Self> {
        vec![Self { beta: 0.5, maximize: true, ..Self::default() }]
    }
}

impl Kernel for Momentum {
    const NAME: &str = "momentum";
    const SHADER: &str = include_str!("../../shaders/rules/momentum.wgsl");
    const STATE: &[StateArray] = &[StateArray::signed("momentum_buffer")];
    const HAS_OWN_LOOPS: bool = true;

    fn prepare(_: [f64; 8], tick: Tick, _: &mut [f64; 2]) -> [f64; 4] {
        padded(&[tick.lr])
    }

    #[inline(always)]
    fn apply<N: Number>(
        step: &Step<N::Scalar>,
        _: &mut Guards<N>,
        column: N,
        grad: N,
        mut x: Values<N>,
    ) -> Values<N> {
        let ([share, ..], [lr, ..]) = (step.options, step.scalars);
        let [momentum_buffer, ..] = &mut x.state;
        *momentum_buffer = blend(*momentum_buffer, grad, share);
        x.weight = x.weight.add_product(column.times(-lr), *momentum_buffer);
        x
    }
}
