use serde::{Deserialize, Serialize};

use super::declaration::{Kernel, Options, Spec, StateArray, Step, Tick, Values, log_beta};
use super::pool::Pooling;
use crate::check;
use crate::check::Checked;
use crate::formats::format::StateFormat;
use crate::math::guards::Guards;
use crate::math::number::{Number, SQUARABLE, blend};

/// Adam (Kingma and Ba, 2015), as `torch.optim.Adam`.
///
/// ```text
/// g ← g + weight_decay·w
/// m ← β1·m + (1 − β1)·g
/// v ← β2·v + (1 − β2)·g²
/// w ← w − lr · m/(1 − β1^t) / (√(v/(1 − β2^t)) + eps)
/// ```
///
/// AMSGrad (Reddi et al., 2018) uses the largest `v` so far in the last line.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Adam {
    /// The learning rate. Default 1e-3.
    pub lr: f64,
    /// The decay rates of the two moments. Default (0.9, 0.999).
    pub betas: (f64, f64),
    /// Added to the divisor, after bias correction. Default 1e-8.
    pub eps: f64,
    /// The L2 penalty. Default 0.
    pub weight_decay: f64,
    /// Divide by the largest second moment so far.
    pub amsgrad: bool,
    /// Keep one second moment for each row, of the mean of its squared gradients.
    pub row_moments: bool,
    /// Climb the gradient instead of descending it.
    pub maximize: bool,
    /// Decay the weights as [`AdamW`] does.
    pub decoupled_weight_decay: bool,
}

/// Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as `torch.optim.AdamW`:
/// `w ← w·(1 − lr·weight_decay)`, then [`Adam`]'s step with no penalty in the gradient.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AdamW {
    /// The learning rate. Default 1e-3.
    pub lr: f64,
    /// The decay rates of the two moments. Default (0.9, 0.999).
    pub betas: (f64, f64),
    /// Added to the divisor, after bias correction. Default 1e-8.
    pub eps: f64,
    /// The share of each weight removed per unit of learning rate. Default 0.01.
    pub weight_decay: f64,
    /// Divide by the largest second moment so far.
    pub amsgrad: bool,
    /// Keep one second moment for each row, of the mean of its squared gradients.
    pub row_moments: bool,
    /// Climb the gradient instead of descending it.
    pub maximize: bool,
}

impl Default for AdamW {
    fn default() -> Self {
        Self {
            lr: 1e-3,
            betas: (0.9, 0.999),
            eps: 1e-8,
            weight_decay: 0.01,
            amsgrad: false,
            row_moments: false,
            maximize: false,
        }
    }
}

impl Default for Adam {
    fn default() -> Self {
        Self { weight_decay: 0.0, decoupled_weight_decay: false, ..AdamW::default().as_adam() }
    }
}

impl AdamW {
    fn as_adam(&self) -> Adam {
        let Self { lr, betas, eps, weight_decay, amsgrad, row_moments, maximize } = *self;
        let decoupled_weight_decay = true;
        Adam {
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            row_moments,
            maximize,
            decoupled_weight_decay,
        }
    }
}

impl Options for AdamW {
    type Kernel = Adam;

    fn spec(&self) -> Spec {
        self.as_adam().spec()
    }

    fn check(&self) -> Checked {
        self.as_adam().check()
    }

    fn variants() -> Vec<Self> {
        vec![Self { weight_decay: 0.3, amsgrad: true, betas: (0.8, 0.9), ..Self::default() }]
    }
}

impl Options for Adam {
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
        let (keeps, pools) = ([true, true, self.amsgrad], self.row_moments);
        Spec { keeps, pools, ..Spec::new(self.lr, self.maximize, &options) }
    }

    fn check(&self) -> Checked {
        check::betas(self.betas)?;
        check::factor("eps", self.eps)?;
        let conflict = "cannot be combined with `amsgrad`, whose maximum is kept for each element";
        check::that("row_moments", !(self.row_moments && self.amsgrad), conflict)?;
        check::factor("weight_decay", self.weight_decay)
    }

    fn variants() -> Vec<Self> {
        let decayed = Self { weight_decay: 0.1, eps: 1e-3, maximize: true, ..Self::default() };
        vec![decayed, Self { row_moments: true, ..decayed }]
    }
}

impl Kernel for Adam {
    const NAME: &str = "adam";
    const SHADER: &str = include_str!("../../shaders/rules/adam.wgsl");
    const STATE: &[StateArray] = &[
        StateArray::signed("exp_avg"),
        StateArray::non_negative("exp_avg_sq"),
        // A running maximum would keep the largest rounding error of 8-bit state for ever.
        StateArray::non_negative("max_exp_avg_sq").optional().narrowest(StateFormat::Bf16).in_f32(),
    ];
    const HAS_OWN_LOOPS: bool = true;
    const POOLING: Option<Pooling> = Some(Pooling { slot: 1, rows: "exp_avg_sq", columns: None });

    fn prepare(options: [f64; 8], tick: Tick, _: &mut [f64; 2]) -> [f64; 4] {
        let [_, share2, _, decoupled_decay, eps, log_beta1, log_beta2, _] = options;
        // The corrections move onto the constants, off the path through the root.
        let root2 = tick.correction(log_beta2).sqrt();
        let rate = tick.lr * root2 / tick.correction(log_beta1);
        [rate, eps * root2, tick.lr * decoupled_decay, share2]
    }

    #[inline(always)]
    fn apply<N: Number>(
        step: &Step<N::Scalar>,
        guards: &mut Guards<N>,
        column: N,
        grad: N,
        mut x: Values<N>,
    ) -> Values<N> {
        let ([share1, _, coupled_decay, ..], [rate, eps, decay, share2]) =
            (step.options, step.scalars);
        let [exp_avg, exp_avg_sq, max_exp_avg_sq] = &mut x.state;
        let grad = guards.within(grad.add_scaled(x.weight, coupled_decay), SQUARABLE);
        *exp_avg = blend(*exp_avg, grad, share1);
        *exp_avg_sq = blend(*exp_avg_sq, grad * grad, share2);
        let mut square = *exp_avg_sq;
        if step.keeps[2] {
            *max_exp_avg_sq = max_exp_avg_sq.at_least(square);
            square = *max_exp_avg_sq;
        }
        let change = guards.ratio(column.times(rate) * *exp_avg, square.root().plus(eps));
        x.weight = x.weight.add_product(x.weight, column.times(-decay)) - change;
        x
    }
}
