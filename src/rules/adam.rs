use serde::{Deserialize, Serialize};

use super::declaration::{Kernel, Options, Spec, Step, Values};
use crate::check;
use crate::check::Checked;
use crate::formats::format::StateFormat;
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
        let Self { lr, betas, eps, weight_decay, amsgrad, maximize } = *self;
        Adam { lr, betas, eps, weight_decay, amsgrad, maximize, decoupled_weight_decay: true }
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
        let options =
            [1.0 - beta1, 1.0 - beta2, self.eps, self.weight_decay - decoupled, decoupled];
        Spec {
            betas: [beta1, beta2],
            // A running maximum would keep the largest rounding error of 8-bit state for ever.
            narrowest: if self.amsgrad { StateFormat::Bf16 } else { StateFormat::Int8 },
            ..Spec::new(self.lr, self.maximize, &options, [true, true, self.amsgrad])
        }
    }

    fn check(&self) -> Checked {
        check::betas(self.betas)?;
        check::factor("eps", self.eps)?;
        check::factor("weight_decay", self.weight_decay)
    }

    fn variants() -> Vec<Self> {
        vec![Self { weight_decay: 0.1, eps: 1e-3, maximize: true, ..Self::default() }]
    }
}

impl Kernel for Adam {
    const SHADER: &str = include_str!("../../shaders/rules/adam.wgsl");
    const STATE: [Option<&str>; 3] = [Some("exp_avg"), Some("exp_avg_sq"), Some("max_exp_avg_sq")];

    #[inline(always)]
    fn apply<N: Number>(step: &Step<N::Scalar>, lr: N, grad: N, mut x: Values<N>) -> Values<N> {
        let [share1, share2, eps, coupled_decay, decoupled_decay, ..] = step.options;
        let grad = step.guards.within(grad.add_scaled(x.weight, coupled_decay), SQUARABLE);
        x.first = blend(x.first, grad, share1);
        x.second = blend(x.second, grad * grad, share2);
        let mut square = x.second;
        if step.has_third {
            x.third = x.third.at_least(x.second);
            square = x.third;
        }
        // The corrections move onto the constants, off the path through the root.
        let root2 = step.correction[1].root();
        let rate = lr.times(root2 / step.correction[0]);
        let change = step.guards.ratio(rate * x.first, square.root().plus(eps * root2));
        x.weight = x.weight.add_product(x.weight, lr.times(-decoupled_decay)) - change;
        x
    }
}
