use serde::{Deserialize, Serialize};

use super::declaration::{Kernel, Options, Spec, StateArray, Step, Tick, Values, log_beta};
use crate::check;
use crate::check::Checked;
use crate::math::guards::Guards;
use crate::math::number::{Number, SQUARABLE, blend};

/// Rectified Adam (Liu et al., 2020), as `torch.optim.RAdam`. `docs/rules.md` has the equations.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RAdam {
    /// The learning rate. Default 1e-3.
    pub lr: f64,
    /// The decay rates of the two moments. Default (0.9, 0.999).
    pub betas: (f64, f64),
    /// Added to the divisor, before bias correction. Default 1e-8.
    pub eps: f64,
    /// The L2 penalty. Default 0.
    pub weight_decay: f64,
    /// Decay the weights as [`AdamW`](crate::AdamW) does.
    pub decoupled_weight_decay: bool,
    /// Climb the gradient instead of descending it.
    pub maximize: bool,
}

impl Default for RAdam {
    fn default() -> Self {
        Self {
            lr: 1e-3,
            betas: (0.9, 0.999),
            eps: 1e-8,
            weight_decay: 0.0,
            decoupled_weight_decay: false,
            maximize: false,
        }
    }
}

impl Options for RAdam {
    type Kernel = Self;

    fn spec(&self) -> Spec {
        let (beta1, beta2) = self.betas;
        let decoupled = if self.decoupled_weight_decay { self.weight_decay } else { 0.0 };
        let options = [
            1.0 - beta1,
            1.0 - beta2,
            self.weight_decay - decoupled,
            decoupled,
            self.eps,
            log_beta(beta1),
            log_beta(beta2),
        ];
        Spec::new(self.lr, self.maximize, &options)
    }

    fn check(&self) -> Checked {
        check::betas(self.betas)?;
        check::factor("eps", self.eps)?;
        check::factor("weight_decay", self.weight_decay)
    }

    fn variants() -> Vec<Self> {
        let decayed = Self { weight_decay: 0.1, betas: (0.7, 0.8), eps: 1e-3, ..Self::default() };
        vec![decayed, Self { decoupled_weight_decay: true, maximize: true, ..decayed }]
    }
}

/// How many gradients a second moment effectively averages after `count` steps: the paper's ρ. It
/// is the difference of two large numbers there, which this form avoids.
fn effective_samples(count: f64, log_beta: f64) -> f64 {
    // This is 1 + 1/y − coth(y).
    let kept = |y: f64| match y < 0.01 {
        true => 1.0 - y / 3.0 + y.powi(3) / 45.0,
        false => 1.0 / y - 2.0 / (2.0 * y).exp_m1(),
    };
    1.0 - kept(-0.5 * log_beta) + count * kept(-0.5 * log_beta * count)
}

impl Kernel for RAdam {
    const NAME: &str = "radam";
    const SHADER: &str = include_str!("../../shaders/rules/radam.wgsl");
    const STATE: &[StateArray] =
        &[StateArray::signed("exp_avg"), StateArray::non_negative("exp_avg_sq")];

    fn prepare(options: [f64; 8], tick: Tick, _: &mut [f64; 2]) -> [f64; 4] {
        let [_, share2, _, decoupled_decay, eps, log_beta1, log_beta2, _] = options;
        let (rate, decay) = (tick.lr / tick.correction(log_beta1), tick.lr * decoupled_decay);
        let (rho, limit) = (effective_samples(tick.count, log_beta2), 2.0 / share2 - 1.0);
        // ρ stays below the count, but may come close enough to be rounded past it.
        if rho <= 5.0 || tick.count <= 5.0 {
            return [rate, 0.0, 1.0, decay];
        }
        let variance = |rho: f64| (rho - 4.0) * (rho - 2.0) / rho;
        let factor = (tick.correction(log_beta2) * variance(rho) / variance(limit)).sqrt();
        [rate * factor, 1.0, eps, decay]
    }

    #[inline(always)]
    fn apply<N: Number>(
        step: &Step<N::Scalar>,
        guards: &mut Guards<N>,
        column: N,
        grad: N,
        mut x: Values<N>,
    ) -> Values<N> {
        let ([share1, share2, coupled_decay, ..], [rate, adapts, floor, decay]) =
            (step.options, step.scalars);
        let [exp_avg, exp_avg_sq, _] = &mut x.state;
        let grad = guards.within(grad.add_scaled(x.weight, coupled_decay), SQUARABLE);
        *exp_avg = blend(*exp_avg, grad, share1);
        *exp_avg_sq = blend(*exp_avg_sq, grad * grad, share2);
        // In the first steps the divisor is 1.
        let divisor = grad.splat_like(floor).add_scaled(exp_avg_sq.root(), adapts);
        let change = guards.ratio(column.times(rate) * *exp_avg, divisor);
        x.weight = x.weight.add_product(x.weight, column.times(-decay)) - change;
        x
    }
}
