use serde::{Deserialize, Serialize};

use super::declaration::{Extent, Kernel, Options, Spec, StateArray, Step, Tick, Values, log_beta};
use super::evaluation::{Evaluation, iterate, marked};
use crate::check;
use crate::check::Checked;
use crate::formats::format::StateFormat;
use crate::math::guards::Guards;
use crate::math::number::{HUGE, Number, SQUARABLE, blend};

/// Schedule-Free AdamW (Defazio et al., 2024), as `schedulefree.AdamWScheduleFree`.
/// `docs/rules.md` has the equations.
///
/// The weights that train are not the ones to evaluate with. For those, call
/// [`swap_in_evaluation_weights`](crate::Optimizer::swap_in_evaluation_weights). An export has them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ScheduleFreeAdamW {
    /// The learning rate. Default 2.5e-3.
    pub lr: f64,
    /// How close to the average the gradients are taken, and the decay rate of the second moment.
    /// Default (0.9, 0.999).
    pub betas: (f64, f64),
    /// Added to the divisor, after bias correction. Default 1e-8.
    pub eps: f64,
    /// Decoupled weight decay. Default 0.
    pub weight_decay: f64,
    /// The rate rises linearly over this many of the tensor's steps. Default 0.
    pub warmup_steps: u32,
    /// A step weighs in the average with this power of its number. Default 0.
    pub r: f64,
    /// It also weighs with this power of the largest rate so far. Default 2.
    pub weight_lr_power: f64,
    /// Climb the gradient instead of descending it.
    pub maximize: bool,
}

impl Default for ScheduleFreeAdamW {
    fn default() -> Self {
        Self {
            lr: 2.5e-3,
            betas: (0.9, 0.999),
            eps: 1e-8,
            weight_decay: 0.0,
            warmup_steps: 0,
            r: 0.0,
            weight_lr_power: 2.0,
            maximize: false,
        }
    }
}

/// The evaluation weights follow from the others by dividing by β1.
const MIN_BETA1: f64 = 1e-3;

impl Options for ScheduleFreeAdamW {
    type Kernel = Self;

    fn spec(&self) -> Spec {
        let (beta1, beta2) = self.betas;
        let options = [
            beta1,
            1.0 - beta2,
            self.weight_decay,
            self.eps,
            log_beta(beta2),
            self.warmup_steps.max(1).into(),
            self.r,
            self.weight_lr_power,
        ];
        let evaluation = Some(Evaluation { slot: 1, share: 1.0 - 1.0 / beta1 });
        Spec { evaluation, ..Spec::new(self.lr, self.maximize, &options) }
    }

    fn check(&self) -> Checked {
        check::between("betas[0]", self.betas.0, MIN_BETA1, 1.0)?;
        check::beta("betas[1]", self.betas.1)?;
        check::factor("eps", self.eps)?;
        check::factor("weight_decay", self.weight_decay)?;
        check::factor("r", self.r)?;
        check::factor("weight_lr_power", self.weight_lr_power)
    }

    fn variants() -> Vec<Self> {
        let weighted = Self { warmup_steps: 5, r: 0.5, weight_lr_power: 1.5, ..Self::default() };
        vec![Self { weight_decay: 0.1, eps: 1e-3, maximize: true, ..weighted }]
    }
}

impl Kernel for ScheduleFreeAdamW {
    const NAME: &str = "schedule_free_adamw";
    const SHADER: &str = include_str!("../../shaders/rules/schedule_free.wgsl");
    const NEEDS_ALL_ROWS: Option<&str> = Some("averages every row over all of the tensor's steps");
    const STATE: &[StateArray] = &[
        // A fresh gradient is divided by the rounded root, which no 8-bit ratio bounds.
        StateArray::non_negative("exp_avg_sq").narrowest(StateFormat::Bf16),
        StateArray::signed("z").in_f32(),
        StateArray::non_negative("lr_max").one_per(Extent::Tensor),
        // The sum of all steps' weights over the last one's. Unlike the sum it cannot overflow, and
        // at a steady rate it is a whole number, which gathers no rounding errors.
        StateArray::non_negative("averaged_steps").one_per(Extent::Tensor),
    ];

    fn prepare(options: [f64; 8], tick: Tick, [lr_max, steps]: &mut [f64; 2]) -> [f64; 4] {
        let [_, _, _, eps, log_beta2, warmup_steps, r, lr_power] = options;
        let lr = tick.lr * (tick.count / warmup_steps).min(1.0);
        // Rounded as it is stored, or a steady rate could seem to rise in every step.
        let highest = lr_max.max(f64::from(lr as f32));
        let of_rate = if highest > 0.0 { *lr_max / highest } else { 0.0 };
        *steps = *steps * (1.0 - 1.0 / tick.count).powf(r) * of_rate.powf(lr_power) + 1.0;
        *lr_max = highest;
        let root2 = tick.correction(log_beta2).sqrt();
        [lr, 1.0 / *steps, root2, eps * root2]
    }

    #[inline(always)]
    fn apply<N: Number>(
        step: &Step<N::Scalar>,
        guards: &mut Guards<N>,
        column: N,
        grad: N,
        mut x: Values<N>,
    ) -> Values<N> {
        let ([beta1, share2, weight_decay, ..], [lr, share, root2, eps]) =
            (step.options, step.scalars);
        let [exp_avg_sq, z, _] = &mut x.state;
        let grad = guards.within(grad, SQUARABLE);
        *exp_avg_sq = blend(*exp_avg_sq, grad * grad, share2);
        let direction = guards.ratio(grad.times(root2), exp_avg_sq.root().plus(eps));
        let direction = guards.within(direction.add_scaled(x.weight, weight_decay), HUGE);
        let change = guards.within(column.times(-lr) * direction, HUGE);
        let (old_z, one) = (iterate(*z, x.weight), N::scalar(1.0));
        let averaged = x.weight.add_scaled(guards.within(old_z - x.weight, HUGE), share);
        x.weight = averaged.add_scaled(change, one - beta1 * (one - share));
        *z = marked(guards.within(old_z + change, HUGE));
        x
    }
}
