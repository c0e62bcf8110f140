use serde::{Deserialize, Serialize};

use super::declaration::{Kernel, Options, Spec, StateArray, Step, Tick, Values, padded};
use crate::check;
use crate::check::Checked;
use crate::formats::format::StateFormat;
use crate::math::guards::Guards;
use crate::math::number::{HUGE, Number, SQUARABLE};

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
        let options = [self.weight_decay, self.eps, self.lr_decay];
        Spec {
            starts: padded(&[self.initial_accumulator_value]),
            ..Spec::new(self.lr, self.maximize, &options)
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
    const NAME: &str = "adagrad";
    const SHADER: &str = include_str!("../../shaders/rules/adagrad.wgsl");
    const STATE: &[StateArray] = &[
        // The sum never forgets, so 8-bit rounding errors would pile up without bound.
        StateArray::non_negative("sum").narrowest(StateFormat::Bf16),
    ];

    fn prepare(options: [f64; 8], tick: Tick, _: &mut [f64; 2]) -> [f64; 4] {
        let [_, _, lr_decay, ..] = options;
        padded(&[tick.lr / (1.0 + (tick.count - 1.0) * lr_decay)])
    }

    #[inline(always)]
    fn apply<N: Number>(
        step: &Step<N::Scalar>,
        guards: &mut Guards<N>,
        column: N,
        grad: N,
        mut x: Values<N>,
    ) -> Values<N> {
        let ([weight_decay, eps, ..], [rate, ..]) = (step.options, step.scalars);
        let [sum, ..] = &mut x.state;
        let grad = guards.within(grad.add_scaled(x.weight, weight_decay), SQUARABLE);
        *sum = guards.within(sum.add_product(grad, grad), HUGE);
        x.weight = x.weight - guards.ratio(column.times(rate) * grad, sum.root().plus(eps));
        x
    }
}
