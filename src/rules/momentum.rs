use serde::{Deserialize, Serialize};

use super::declaration::{Kernel, Options, Spec, Step, Values};
use crate::check;
use crate::check::Checked;
use crate::math::number::{Number, blend};

/// Momentum in its averaged form. For PyTorch's form, which sums gradients and so takes steps
/// 1/(1 − β) times as long, use [`Sgd`](super::Sgd).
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
        Spec::new(self.lr, self.maximize, &[1.0 - self.beta], [true, false, false])
    }

    fn check(&self) -> Checked {
        check::beta("beta", self.beta)
    }

    fn variants() -> Vec<Self> {
        vec![Self { beta: 0.5, maximize: true, ..Self::default() }]
    }
}

impl Kernel for Momentum {
    const SHADER: &str = include_str!("../../shaders/rules/momentum.wgsl");
    const STATE: [Option<&str>; 3] = [Some("momentum_buffer"), None, None];

    #[inline(always)]
    fn apply<N: Number>(step: &Step<N::Scalar>, lr: N, grad: N, mut x: Values<N>) -> Values<N> {
        let [share, ..] = step.options;
        x.first = blend(x.first, grad, share);
        x.weight = x.weight.add_product(-lr, x.first);
        x
    }
}
