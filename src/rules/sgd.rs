use serde::{Deserialize, Serialize};

use super::declaration::{Kernel, Options, Spec, Step, Values};
use crate::check;
use crate::check::Checked;
use crate::math::number::{Float, HUGE, Number};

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
    const OPTIONAL_FIRST: bool = true;

    #[inline(always)]
    fn apply<N: Number>(step: &Step<N::Scalar>, lr: N, grad: N, mut x: Values<N>) -> Values<N> {
        let [momentum, undamped, weight_decay, nesterov, ..] = step.options;
        let grad = step.guards.within(grad.add_scaled(x.weight, weight_decay), HUGE);
        let mut direction = grad;
        if step.has_first {
            let share = if step.count == 1 { N::Scalar::of(1.0) } else { undamped };
            x.first = step.guards.within(grad.times(share).add_scaled(x.first, momentum), HUGE);
            direction = x.first;
            if nesterov != N::Scalar::of(0.0) {
                direction = step.guards.within(grad.add_scaled(x.first, momentum), HUGE);
            }
        }
        x.weight = x.weight.add_product(-lr, direction);
        x
    }
}
