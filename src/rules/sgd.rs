use serde::{Deserialize, Serialize};

use super::declaration::{Kernel, Options, Spec, StateArray, Step, Tick, Values, padded};
use crate::check;
use crate::check::Checked;
use crate::math::guards::Guards;
use crate::math::number::{HUGE, Number};

/// Stochastic gradient descent, as `torch.optim.SGD`.
///
/// ```text
/// g ← g + weight_decay·w
/// b ← momentum·b + (1 − dampening)·g      (b ← g in the first step)
/// w ← w − lr·b                            (Nesterov: w − lr·(g + momentum·b))
/// ```
///
/// Without momentum there is no state, and `w ← w − lr·g`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sgd {
    /// The learning rate. Default 1e-3.
    pub lr: f64,
    /// How much of the velocity a step keeps. Default 0.
    pub momentum: f64,
    /// The share of each gradient withheld from the velocity. Default 0.
    pub dampening: f64,
    /// The L2 penalty. Default 0.
    pub weight_decay: f64,
    /// Look ahead along the velocity. Needs momentum and no dampening.
    pub nesterov: bool,
    /// Climb the gradient instead of descending it.
    pub maximize: bool,
}

impl Default for Sgd {
    fn default() -> Self {
        Self {
            lr: 1e-3,
            momentum: 0.0,
            dampening: 0.0,
            weight_decay: 0.0,
            nesterov: false,
            maximize: false,
        }
    }
}

impl Options for Sgd {
    type Kernel = Self;

    fn spec(&self) -> Spec {
        let options =
            [self.momentum, 1.0 - self.dampening, self.weight_decay, self.nesterov.into()];
        Spec { keeps: [self.momentum != 0.0; _], ..Spec::new(self.lr, self.maximize, &options) }
    }

    fn check(&self) -> Checked {
        check::factor("momentum", self.momentum)?;
        check::between("dampening", self.dampening, 0.0, 1.0)?;
        check::factor("weight_decay", self.weight_decay)?;
        let can_look_ahead = self.momentum > 0.0 && self.dampening == 0.0;
        check::that(
            "nesterov",
            !self.nesterov || can_look_ahead,
            "needs a momentum and no dampening",
        )
    }

    fn variants() -> Vec<Self> {
        let heavy = Self { momentum: 0.9, weight_decay: 0.1, ..Self::default() };
        vec![Self { dampening: 0.25, ..heavy }, Self { nesterov: true, maximize: true, ..heavy }]
    }
}

impl Kernel for Sgd {
    const NAME: &str = "sgd";
    const SHADER: &str = include_str!("../../shaders/rules/sgd.wgsl");
    const STATE: &[StateArray] = &[StateArray::signed("momentum_buffer").optional()];
    const HAS_OWN_LOOPS: bool = true;

    fn prepare(options: [f64; 8], tick: Tick, _: &mut [f64; 2]) -> [f64; 4] {
        let [_, undamped, ..] = options;
        padded(&[tick.lr, if tick.count == 1.0 { 1.0 } else { undamped }])
    }

    #[inline(always)]
    fn apply<N: Number>(
        step: &Step<N::Scalar>,
        guards: &mut Guards<N>,
        column: N,
        grad: N,
        mut x: Values<N>,
    ) -> Values<N> {
        let ([momentum, _, weight_decay, nesterov, ..], [lr, share, ..]) =
            (step.options, step.scalars);
        let [momentum_buffer, ..] = &mut x.state;
        let grad = guards.within(grad.add_scaled(x.weight, weight_decay), HUGE);
        let mut direction = grad;
        if step.keeps[0] {
            *momentum_buffer =
                guards.within(grad.times(share).add_scaled(*momentum_buffer, momentum), HUGE);
            direction = *momentum_buffer;
            if nesterov != N::scalar(0.0) {
                direction = guards.within(grad.add_scaled(direction, momentum), HUGE);
            }
        }
        x.weight = x.weight.add_product(column.times(-lr), direction);
        x
    }
}
