use serde::{Deserialize, Serialize};

use super::declaration::{Kernel, Options, Spec, Step, Values};
use crate::check;
use crate::check::Checked;
use crate::formats::format::StateFormat;
use crate::math::number::{Float, HUGE, Number, SQUARABLE};

/// Adagrad (Duchi et al., 2011), as `torch.optim.Adagrad`.
///
/// ```text
/// g ← g + weight_decay·w
/// s ← s + g²
/// w ← w − lr/(1 + (t − 1)·lr_decay) · g/(√s + eps)
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Adagrad {
    /// The learning rate. Default 1e-2.
    pub lr: f64,
    /// How fast the rate falls with the step count. Default 0.
    pub lr_decay: f64,
    /// The L2 penalty. Default 0.
    pub weight_decay: f64,
    /// Where the sum of squares starts. Default 0.
    pub initial_accumulator_value: f64,
    /// Added to the divisor. Default 1e-10.
    pub eps: f64,
    /// Climb the gradient instead of descending it.
    pub maximize: bool,
}

impl Default for Adagrad {
    fn default() -> Self {
        Self {
            lr: 1e-2,
            lr_decay: 0.0,
            weight_decay: 0.0,
            initial_accumulator_value: 0.0,
            eps: 1e-10,
            maximize: false,
        }
    }
}

impl Options for Adagrad {
    type Kernel = Self;

    fn spec(&self) -> Spec {
        let options = [self.lr_decay, self.weight_decay, self.eps];
        Spec {
            initial_second: self.initial_accumulator_value,
            // The sum never forgets, so 8-bit rounding errors would pile up without bound.
            narrowest: StateFormat::Bf16,
            ..Spec::new(self.lr, self.maximize, &options, [false, true, false])
        }
    }

    fn check(&self) -> Checked {
        check::factor("lr_decay", self.lr_decay)?;
        check::factor("weight_decay", self.weight_decay)?;
        check::factor("initial_accumulator_value", self.initial_accumulator_value)?;
        check::factor("eps", self.eps)
    }

    fn variants() -> Vec<Self> {
        vec![Self {
            lr_decay: 0.1,
            weight_decay: 0.1,
            initial_accumulator_value: 0.5,
            maximize: true,
            ..Self::default()
        }]
    }
}

impl Kernel for Adagrad {
    const SHADER: &str = include_str!("../../shaders/rules/adagrad.wgsl");
    const STATE: [Option<&str>; 3] = [None, Some("sum"), None];

    #[inline(always)]
    fn apply<N: Number>(step: &Step<N::Scalar>, lr: N, grad: N, mut x: Values<N>) -> Values<N> {
        let [lr_decay, weight_decay, eps, ..] = step.options;
        let grad = step.guards.within(grad.add_scaled(x.weight, weight_decay), SQUARABLE);
        x.second = step.guards.within(x.second.add_product(grad, grad), HUGE);
        let one = N::Scalar::of(1.0);
        let decay = one / (one + (N::Scalar::of(step.count.into()) - one) * lr_decay);
        x.weight = x.weight - step.guards.ratio(lr.times(decay) * grad, x.second.root().plus(eps));
        x
    }
}
