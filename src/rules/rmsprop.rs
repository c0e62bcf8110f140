use serde::{Deserialize, Serialize};

use super::declaration::{Kernel, Options, Spec, StateArray, Step, Tick, Values, padded};
use crate::check;
use crate::check::Checked;
use crate::formats::format::StateFormat;
use crate::math::guards::Guards;
use crate::math::number::{HUGE, Number, SQUARABLE, blend};

/// RMSprop (Tieleman and Hinton, 2012), as `torch.optim.RMSprop`.
///
/// ```text
/// g ← g + weight_decay·w
/// v ← alpha·v + (1 − alpha)·g²
/// a ← alpha·a + (1 − alpha)·g            (only when centered, else 0)
/// b ← momentum·b + g/(√(v − a²) + eps)
/// w ← w − lr·b
/// ```
///
/// Where rounding makes `v − a²` negative it counts as zero; PyTorch gives NaN there.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RmsProp {
    /// The learning rate. Default 1e-2.
    pub lr: f64,
    /// The decay rate of the averages. Default 0.99.
    pub alpha: f64,
    /// Added to the divisor. Default 1e-8.
    pub eps: f64,
    /// The L2 penalty. Default 0.
    pub weight_decay: f64,
    /// How much of the velocity a step keeps. Default 0.
    pub momentum: f64,
    /// Divide by the gradient's deviation instead of its root mean square.
    pub centered: bool,
    /// Climb the gradient instead of descending it.
    pub maximize: bool,
}

impl Default for RmsProp {
    fn default() -> Self {
        Self {
            lr: 1e-2,
            alpha: 0.99,
            eps: 1e-8,
            weight_decay: 0.0,
            momentum: 0.0,
            centered: false,
            maximize: false,
        }
    }
}

impl Options for RmsProp {
    type Kernel = Self;

    fn spec(&self) -> Spec {
        let options = [1.0 - self.alpha, self.eps, self.weight_decay, self.momentum];
        Spec {
            keeps: [self.momentum != 0.0, true, self.centered],
            ..Spec::new(self.lr, self.maximize, &options)
        }
    }

    fn check(&self) -> Checked {
        check::between("alpha", self.alpha, 0.0, 1.0)?;
        check::factor("eps", self.eps)?;
        check::factor("weight_decay", self.weight_decay)?;
        check::factor("momentum", self.momentum)
    }

    fn variants() -> Vec<Self> {
        let heavy = Self { momentum: 0.5, eps: 1e-3, ..Self::default() };
        vec![heavy, Self { centered: true, weight_decay: 0.1, maximize: true, ..heavy }]
    }
}

impl Kernel for RmsProp {
    const NAME: &str = "rmsprop";
    const SHADER: &str = include_str!("../../shaders/rules/rmsprop.wgsl");
    const STATE: &[StateArray] = &[
        StateArray::signed("momentum_buffer").optional(),
        // A fresh gradient is divided by the rounded root, which no 8-bit ratio bounds.
        StateArray::non_negative("square_avg").narrowest(StateFormat::Bf16),
        // Centering subtracts two close numbers, which rounding would turn into noise.
        StateArray::signed("grad_avg").optional().narrowest(StateFormat::F32).in_f32(),
    ];

    fn prepare(_: [f64; 8], tick: Tick, _: &mut [f64; 2]) -> [f64; 4] {
        padded(&[tick.lr])
    }

    #[inline(always)]
    fn apply<N: Number>(
        step: &Step<N::Scalar>,
        guards: &mut Guards<N>,
        column: N,
        grad: N,
        mut x: Values<N>,
    ) -> Values<N> {
        let ([share, eps, weight_decay, momentum, ..], [lr, ..]) = (step.options, step.scalars);
        let [momentum_buffer, square_avg, grad_avg] = &mut x.state;
        let grad = guards.within(grad.add_scaled(x.weight, weight_decay), SQUARABLE);
        *square_avg = blend(*square_avg, grad * grad, share);
        let mut variance = *square_avg;
        if step.keeps[2] {
            *grad_avg = blend(*grad_avg, grad, share);
            variance = (variance - *grad_avg * *grad_avg).at_least(grad.constant(0.0));
        }
        let mut direction = guards.ratio(grad, variance.root().plus(eps));
        if step.keeps[0] {
            *momentum_buffer =
                guards.within(direction.add_scaled(*momentum_buffer, momentum), HUGE);
            direction = *momentum_buffer;
        }
        x.weight = x.weight.add_product(column.times(-lr), direction);
        x
    }
}
