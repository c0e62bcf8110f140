use serde::{Deserialize, Serialize};

use super::declaration::{Kernel, Options, RateFactor, Spec, StateArray, Step, Tick, Values};
use super::norms::step_along;
use super::pool::Pooling;
use crate::check;
use crate::check::{Checked, MAX_FACTOR};
use crate::formats::format::StateFormat;
use crate::math::guards::Guards;
use crate::math::number::{HUGE, Number, SQUARABLE, blend};

/// Adafactor (Shazeer and Stern, 2018), as `torch.optim.Adafactor`. A tensor of several dimensions
/// keeps second moments only for the rows and columns of its last two. `docs/rules.md` has the
/// equations.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Adafactor {
    /// The most that a step may be as a share of the weights' size. Default 1e-2.
    pub lr: f64,
    /// A new square's share is this power of the step count. Default −0.8.
    pub beta2_decay: f64,
    /// The least divisor, where `None` is f32's epsilon, and the least size that weights are taken
    /// to have. Default (`None`, 1e-3).
    pub eps: (Option<f64>, f64),
    /// The root mean square that a step's direction is clipped to. Default 1.
    pub d: f64,
    /// Decoupled weight decay. Default 0.
    pub weight_decay: f64,
    /// Climb the gradient instead of descending it.
    pub maximize: bool,
}

impl Default for Adafactor {
    fn default() -> Self {
        let eps = (None, 1e-3);
        Self { lr: 1e-2, beta2_decay: -0.8, eps, d: 1.0, weight_decay: 0.0, maximize: false }
    }
}

impl Options for Adafactor {
    type Kernel = Self;

    fn spec(&self) -> Spec {
        let (eps1, eps2) = (self.eps.0.unwrap_or(f32::EPSILON.into()), self.eps.1);
        let options = [self.beta2_decay, self.d, 0.0, self.weight_decay, eps1, eps2];
        Spec { pools: true, ..Spec::new(self.lr, self.maximize, &options) }
    }

    fn check(&self) -> Checked {
        check::between("beta2_decay", self.beta2_decay, -MAX_FACTOR, 0.0)?;
        check::factor("eps[0]", self.eps.0.unwrap_or(0.0))?;
        check::factor("eps[1]", self.eps.1)?;
        check::between("d", self.d, 1.0, HUGE)?;
        check::factor("weight_decay", self.weight_decay)
    }

    fn variants() -> Vec<Self> {
        let floored = Self { eps: (Some(0.5), 0.75), beta2_decay: -0.5, ..Self::default() };
        vec![Self { d: 1.01, weight_decay: 0.3, maximize: true, ..floored }]
    }
}

impl Kernel for Adafactor {
    const NAME: &str = "adafactor";
    const SHADER: &str = include_str!("../../shaders/rules/adafactor.wgsl");
    // A fresh gradient is divided by the rounded root, which no 8-bit ratio bounds.
    const NEEDS_ALL_ROWS: Option<&str> = Some("takes means over all rows");
    const STATE: &[StateArray] =
        &[StateArray::non_negative("variance").narrowest(StateFormat::Bf16)];
    const POOLING: Option<Pooling> =
        Some(Pooling { slot: 0, rows: "row_var", columns: Some("col_var") });
    const RATE_FACTOR: Option<RateFactor> =
        Some(|[_, d, _, _, _, eps2, ..], weights, direction| {
            weights.max(eps2) / f64::max(direction / d, 1.0)
        });

    fn prepare(options: [f64; 8], tick: Tick, _: &mut [f64; 2]) -> [f64; 4] {
        let [beta2_decay, _, _, weight_decay, eps1, ..] = options;
        let rate = tick.lr.min(tick.count.sqrt().recip());
        [rate, tick.lr * weight_decay, eps1, tick.count.powf(beta2_decay)]
    }

    #[inline(always)]
    fn apply<N: Number>(
        step: &Step<N::Scalar>,
        guards: &mut Guards<N>,
        column: N,
        grad: N,
        mut x: Values<N>,
    ) -> Values<N> {
        let ([_, _, eps1, share], [variance, ..]) = (step.scalars, &mut x.state);
        let grad = guards.within(grad, SQUARABLE);
        *variance = blend(*variance, grad * grad, share);
        let direction = guards.ratio(grad, variance.root().at_least(grad.splat_like(eps1)));
        x.weight = step_along(step, guards, column, direction, x.weight);
        x
    }
}
