use serde::{Deserialize, Serialize};

use super::declaration::{
    Kernel, Options, RateFactor, Spec, StateArray, Step, Tick, Values, log_beta,
};
use super::norms::step_along;
use crate::check;
use crate::check::Checked;
use crate::math::guards::Guards;
use crate::math::number::{HUGE, Number, SQUARABLE, blend};

/// LAMB (You et al., 2020): AdamW's step, scaled to the size of each tensor's weights.
/// `docs/rules.md` has the equations.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Lamb {
    /// The norm of a step over that of the weights. Default 1e-3.
    pub lr: f64,
    /// The decay rates of the two moments. Default (0.9, 0.999).
    pub betas: (f64, f64),
    /// Added to the divisor, after bias correction. Default 1e-6.
    pub eps: f64,
    /// Decoupled weight decay, which counts toward the step's norm. Default 0.
    pub weight_decay: f64,
    /// Climb the gradient instead of descending it.
    pub maximize: bool,
}

impl Default for Lamb {
    fn default() -> Self {
        Self { lr: 1e-3, betas: (0.9, 0.999), eps: 1e-6, weight_decay: 0.0, maximize: false }
    }
}

impl Options for Lamb {
    type Kernel = Self;

    fn spec(&self) -> Spec {
        let Self { betas: (beta1, beta2), weight_decay, eps, .. } = *self;
        let options =
            [1.0 - beta1, 1.0 - beta2, weight_decay, eps, log_beta(beta1), log_beta(beta2)];
        Spec::new(self.lr, self.maximize, &options)
    }

    fn check(&self) -> Checked {
        check::betas(self.betas)?;
        check::factor("eps", self.eps)?;
        check::factor("weight_decay", self.weight_decay)
    }

    fn variants() -> Vec<Self> {
        vec![Self { weight_decay: 0.3, eps: 1e-2, maximize: true, ..Self::default() }]
    }
}

impl Kernel for Lamb {
    const NAME: &str = "lamb";
    const SHADER: &str = include_str!("../../shaders/rules/lamb.wgsl");
    const STATE: &[StateArray] =
        &[StateArray::signed("exp_avg"), StateArray::non_negative("exp_avg_sq")];
    const RATE_FACTOR: Option<RateFactor> =
        Some(
            |_, weights, direction| {
                if weights > 0.0 && direction > 0.0 { weights / direction } else { 1.0 }
            },
        );

    fn prepare(options: [f64; 8], tick: Tick, _: &mut [f64; 2]) -> [f64; 4] {
        let [_, _, _, eps, log_beta1, log_beta2, ..] = options;
        let root2 = tick.correction(log_beta2).sqrt();
        [tick.lr, 0.0, root2 / tick.correction(log_beta1), eps * root2]
    }

    #[inline(always)]
    fn apply<N: Number>(
        step: &Step<N::Scalar>,
        guards: &mut Guards<N>,
        column: N,
        grad: N,
        mut x: Values<N>,
    ) -> Values<N> {
        let ([share1, share2, weight_decay, ..], [_, _, gain, eps]) = (step.options, step.scalars);
        let [exp_avg, exp_avg_sq, _] = &mut x.state;
        let grad = guards.within(grad, SQUARABLE);
        *exp_avg = blend(*exp_avg, grad, share1);
        *exp_avg_sq = blend(*exp_avg_sq, grad * grad, share2);
        let scaled = guards.ratio(exp_avg.times(gain), exp_avg_sq.root().plus(eps));
        let direction = guards.within(scaled.add_scaled(x.weight, weight_decay), HUGE);
        x.weight = step_along(step, guards, column, direction, x.weight);
        x
    }
}
