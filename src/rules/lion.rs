use serde::{Deserialize, Serialize};

use super::declaration::{Kernel, Options, Spec, StateArray, Step, Tick, Values, padded};
use crate::check;
use crate::check::Checked;
use crate::math::guards::Guards;
use crate::math::number::{HUGE, Number, blend};

/// Lion (Chen et al., 2023). Every step has the full length `lr`, so it wants a smaller rate
/// than Adam.
///
/// ```text
/// w ← w − lr·(sign(β1·m + (1 − β1)·g) + weight_decay·w)
/// m ← β2·m + (1 − β2)·g
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Lion {
    /// The learning rate. Default 1e-4.
    pub lr: f64,
    /// The momentum's share in the step, and its decay rate. Default (0.9, 0.99).
    pub betas: (f64, f64),
    /// Decoupled weight decay. Default 0.
    pub weight_decay: f64,
    /// Climb the gradient instead of descending it.
    pub maximize: bool,
}

impl Default for Lion {
    fn default() -> Self {
        Self { lr: 1e-4, betas: (0.9, 0.99), weight_decay: 0.0, maximize: false }
    }
}

impl Options for Lion {
    type Kernel = Self;

    fn spec(&self) -> Spec {
        let options = [1.0 - self.betas.0, 1.0 - self.betas.1, self.weight_decay];
        Spec::new(self.lr, self.maximize, &options)
    }

    fn check(&self) -> Checked {
        check::betas(self.betas)?;
        check::factor("weight_decay", self.weight_decay)
    }

    fn variants() -> Vec<Self> {
        vec![Self { weight_decay: 0.3, maximize: true, ..Self::default() }]
    }
}

impl Kernel for Lion {
    const NAME: &str = "lion";
    const SHADER: &str = include_str!("../../shaders/rules/lion.wgsl");
    const STATE: &[StateArray] = &[StateArray::signed("exp_avg")];
    const TAKES_SIGN: bool = true;
    const HAS_OWN_LOOPS: bool = true;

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
        let ([share1, share2, weight_decay, ..], [lr, ..]) = (step.options, step.scalars);
        let [exp_avg, ..] = &mut x.state;
        let direction = blend(*exp_avg, grad, share1).sign();
        *exp_avg = blend(*exp_avg, grad, share2);
        let direction = guards.within(direction.add_scaled(x.weight, weight_decay), HUGE);
        x.weight = x.weight.add_product(column.times(-lr), direction);
        x
    }
}
