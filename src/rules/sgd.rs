use serde::{Deserialize, Serialize};

use super::math::{HUGE, within};
use super::{Float, Kernel, Options, Spec, Step, Values};
use crate::check::{self, Checked};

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
        Spec::new(self.lr, self.maximize, &options, [self.momentum != 0.0, false, false])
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
    const SHADER: &str = include_str!("../../shaders/rules/sgd.wgsl");
    const STATE: [Option<&str>; 3] = [Some("momentum_buffer"), None, None];

    #[inline(always)]
    fn apply<T: Float>(step: &Step<T>, lr: T, grad: T, mut x: Values<T>) -> Values<T> {
        let [momentum, undamped, weight_decay, nesterov, ..] = step.options;
        let grad = within(grad + weight_decay * x.weight, HUGE);
        let mut direction = grad;
        if step.has_first {
            let share = if step.count == 1 { T::of(1.0) } else { undamped };
            x.first = within(momentum * x.first + share * grad, HUGE);
            let ahead = within(grad + momentum * x.first, HUGE);
            direction = if nesterov != T::of(0.0) { ahead } else { x.first };
        }
        x.weight = x.weight - lr * direction;
        x
    }
}
