use serde::{Deserialize, Serialize};

use super::declaration::{Kernel, Options, Spec, StateArray, Step, Tick, Values, log_beta, padded};
use crate::check;
use crate::check::Checked;
use crate::formats::format::StateFormat;
use crate::math::guards::Guards;
use crate::math::number::{Number, SQUARABLE, blend};

/// Adam with the infinity norm (Kingma and Ba, 2015), as `torch.optim.Adamax`. `docs/rules.md` has
/// the equations.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Adamax {
    /// The learning rate. Default 2e-3.
    pub lr: f64,
    /// The decay rates of the mean and of the largest magnitude. Default (0.9, 0.999).
    pub betas: (f64, f64),
    /// Added to each gradient's magnitude. Default 1e-8.
    pub eps: f64,
    /// The L2 penalty. Default 0.
    pub weight_decay: f64,
    /// Climb the gradient instead of descending it.
    pub maximize: bool,
}

impl Default for Adamax {
    fn default() -> Self {
        Self { lr: 2e-3, betas: (0.9, 0.999), eps: 1e-8, weight_decay: 0.0, maximize: false }
    }
}

impl Options for Adamax {
    type Kernel = Self;

    fn spec(&self) -> Spec {
        let (beta1, beta2) = self.betas;
        let options = [1.0 - beta1, 1.0 - beta2, self.weight_decay, self.eps, log_beta(beta1)];
        Spec::new(self.lr, self.maximize, &options)
    }

    fn check(&self) -> Checked {
        check::betas(self.betas)?;
        check::factor("eps", self.eps)?;
        check::factor("weight_decay", self.weight_decay)
    }

    fn variants() -> Vec<Self> {
        let brisk = Self { betas: (0.7, 0.8), eps: 1e-2, ..Self::default() };
        vec![Self { weight_decay: 0.1, maximize: true, ..brisk }]
    }
}

impl Kernel for Adamax {
    const NAME: &str = "adamax";
    const SHADER: &str = include_str!("../../shaders/rules/adamax.wgsl");
    const STATE: &[StateArray] = &[
        StateArray::signed("exp_avg"),
        // 8-bit state codes a mean against a mean square, and this is none.
        StateArray::non_negative("exp_inf").narrowest(StateFormat::Bf16),
    ];

    fn prepare(options: [f64; 8], tick: Tick, _: &mut [f64; 2]) -> [f64; 4] {
        let [_, _, _, _, log_beta1, ..] = options;
        padded(&[tick.lr / tick.correction(log_beta1)])
    }

    #[inline(always)]
    fn apply<N: Number>(
        step: &Step<N::Scalar>,
        guards: &mut Guards<N>,
        column: N,
        grad: N,
        mut x: Values<N>,
    ) -> Values<N> {
        let ([share1, share2, weight_decay, eps, ..], [rate, ..]) = (step.options, step.scalars);
        let [exp_avg, exp_inf, _] = &mut x.state;
        // WGSL promises nothing for a divisor near the largest f32, so it stays well below.
        let grad = guards.within(grad.add_scaled(x.weight, weight_decay), SQUARABLE);
        *exp_avg = blend(*exp_avg, grad, share1);
        *exp_inf = exp_inf.add_scaled(*exp_inf, -share2).at_least(grad.magnitude().plus(eps));
        x.weight = x.weight.add_product(column.times(-rate), guards.ratio(*exp_avg, *exp_inf));
        x
    }
}
