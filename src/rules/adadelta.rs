use serde::{Deserialize, Serialize};

use super::declaration::{Kernel, Options, Spec, StateArray, Step, Tick, Values, padded};
use crate::check;
use crate::check::Checked;
use crate::formats::format::StateFormat;
use crate::math::guards::Guards;
use crate::math::number::{Number, SQUARABLE, blend};

/// Adadelta (Zeiler, 2012), as `torch.optim.Adadelta`. `docs/rules.md` has the equations.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Adadelta {
    /// The factor on each step. Default 1.
    pub lr: f64,
    /// The decay rate of both averages. Default 0.9.
    pub rho: f64,
    /// Added under both roots, so it also sets the length of the first steps. Default 1e-6.
    pub eps: f64,
    /// The L2 penalty. Default 0.
    pub weight_decay: f64,
    /// Climb the gradient instead of descending it.
    pub maximize: bool,
}

impl Default for Adadelta {
    fn default() -> Self {
        Self { lr: 1.0, rho: 0.9, eps: 1e-6, weight_decay: 0.0, maximize: false }
    }
}

impl Options for Adadelta {
    type Kernel = Self;

    fn spec(&self) -> Spec {
        Spec::new(self.lr, self.maximize, &[1.0 - self.rho, self.eps, self.weight_decay])
    }

    fn check(&self) -> Checked {
        check::between("rho", self.rho, 0.0, 1.0)?;
        check::factor("eps", self.eps)?;
        check::factor("weight_decay", self.weight_decay)
    }

    fn variants() -> Vec<Self> {
        vec![Self { rho: 0.7, eps: 0.1, weight_decay: 0.1, maximize: true, ..Self::default() }]
    }
}

impl Kernel for Adadelta {
    const NAME: &str = "adadelta";
    const SHADER: &str = include_str!("../../shaders/rules/adadelta.wgsl");
    const STATE: &[StateArray] = &[
        StateArray::non_negative("square_avg").narrowest(StateFormat::Bf16),
        StateArray::non_negative("acc_delta").narrowest(StateFormat::Bf16),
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
        let ([share, eps, weight_decay, ..], [lr, ..]) = (step.options, step.scalars);
        let [square_avg, acc_delta, _] = &mut x.state;
        let grad = guards.within(grad.add_scaled(x.weight, weight_decay), SQUARABLE);
        *square_avg = blend(*square_avg, grad * grad, share);
        // One root of the quotient would be quicker, but the quotient can underflow.
        let delta = guards.ratio(acc_delta.plus(eps).root() * grad, square_avg.plus(eps).root());
        let delta = guards.within(delta, SQUARABLE);
        *acc_delta = blend(*acc_delta, delta * delta, share);
        x.weight = x.weight.add_product(column.times(-lr), delta);
        x
    }
}
