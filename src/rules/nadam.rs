use serde::{Deserialize, Serialize};

use super::declaration::{
    Extent, Kernel, Options, Spec, StateArray, Step, Tick, Values, log_beta, padded,
};
use crate::check;
use crate::check::Checked;
use crate::formats::format::StateFormat;
use crate::math::guards::Guards;
use crate::math::number::{HUGE, Number, SQUARABLE, blend};

/// Adam with Nesterov momentum (Dozat, 2016), as `torch.optim.NAdam`. `docs/rules.md` has the
/// equations.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NAdam {
    /// The learning rate. Default 2e-3.
    pub lr: f64,
    /// The decay rates of the two moments. Default (0.9, 0.999).
    pub betas: (f64, f64),
    /// Added to the divisor, after bias correction. Default 1e-8.
    pub eps: f64,
    /// The L2 penalty. Default 0.
    pub weight_decay: f64,
    /// How quickly the momentum rises from half of `betas.0` to all of it. Default 4e-3.
    pub momentum_decay: f64,
    /// Decay the weights as [`AdamW`](crate::AdamW) does.
    pub decoupled_weight_decay: bool,
    /// Climb the gradient instead of descending it.
    pub maximize: bool,
}

impl Default for NAdam {
    fn default() -> Self {
        Self {
            lr: 2e-3,
            betas: (0.9, 0.999),
            eps: 1e-8,
            weight_decay: 0.0,
            momentum_decay: 4e-3,
            decoupled_weight_decay: false,
            maximize: false,
        }
    }
}

impl Options for NAdam {
    type Kernel = Self;

    fn spec(&self) -> Spec {
        let (beta1, beta2) = self.betas;
        let decoupled = if self.decoupled_weight_decay { self.weight_decay } else { 0.0 };
        let log_fade = 0.96_f64.ln() * self.momentum_decay;
        let options = [
            1.0 - beta1,
            1.0 - beta2,
            self.weight_decay - decoupled,
            decoupled,
            self.eps,
            log_beta(beta2),
            log_fade,
        ];
        Spec { starts: padded(&[0.0, 0.0, 1.0]), ..Spec::new(self.lr, self.maximize, &options) }
    }

    fn check(&self) -> Checked {
        check::betas(self.betas)?;
        check::factor("eps", self.eps)?;
        check::factor("weight_decay", self.weight_decay)?;
        check::factor("momentum_decay", self.momentum_decay)
    }

    fn variants() -> Vec<Self> {
        let decayed = Self { weight_decay: 0.1, momentum_decay: 0.5, eps: 1e-3, ..Self::default() };
        vec![decayed, Self { decoupled_weight_decay: true, maximize: true, ..decayed }]
    }
}

impl Kernel for NAdam {
    const NAME: &str = "nadam";
    const SHADER: &str = include_str!("../../shaders/rules/nadam.wgsl");
    const STATE: &[StateArray] = &[
        StateArray::signed("exp_avg"),
        // A fresh gradient is divided by the rounded root, which no 8-bit ratio bounds.
        StateArray::non_negative("exp_avg_sq").narrowest(StateFormat::Bf16),
        StateArray::non_negative("mu_product").one_per(Extent::Tensor),
    ];

    fn prepare(options: [f64; 8], tick: Tick, [mu_product, _]: &mut [f64; 2]) -> [f64; 4] {
        let [share1, _, _, decoupled_decay, eps, log_beta2, log_fade, _] = options;
        let [withheld, next_withheld] = [tick.count, tick.count + 1.0]
            .map(|count| share1 + (1.0 - share1) * 0.5 * (count * log_fade).exp());
        let next_mu = 1.0 - next_withheld;
        *mu_product *= 1.0 - withheld;
        let root2 = tick.correction(log_beta2).sqrt();
        let grad_rate = withheld / (1.0 - *mu_product).max(share1);
        let average_rate = next_mu / (1.0 - *mu_product * next_mu).max(share1);
        [
            tick.lr * root2 * grad_rate,
            tick.lr * root2 * average_rate,
            eps * root2,
            tick.lr * decoupled_decay,
        ]
    }

    #[inline(always)]
    fn apply<N: Number>(
        step: &Step<N::Scalar>,
        guards: &mut Guards<N>,
        column: N,
        grad: N,
        mut x: Values<N>,
    ) -> Values<N> {
        let ([share1, share2, coupled_decay, ..], [grad_rate, average_rate, eps, decay]) =
            (step.options, step.scalars);
        let [exp_avg, exp_avg_sq, _] = &mut x.state;
        let grad = guards.within(grad.add_scaled(x.weight, coupled_decay), SQUARABLE);
        *exp_avg = blend(*exp_avg, grad, share1);
        *exp_avg_sq = blend(*exp_avg_sq, grad * grad, share2);
        let ahead = guards.within(grad.times(grad_rate).add_scaled(*exp_avg, average_rate), HUGE);
        let change = guards.ratio(column * ahead, exp_avg_sq.root().plus(eps));
        x.weight = x.weight.add_product(x.weight, column.times(-decay)) - change;
        x
    }
}
