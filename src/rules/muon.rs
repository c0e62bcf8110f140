use serde::{Deserialize, Serialize};

use super::declaration::{Kernel, Options, Spec, StateArray, Step, Tick, Values, padded};
use super::iteration::{AdjustLr, Iteration};
use crate::check;
use crate::check::Checked;
use crate::formats::format::StateFormat;
use crate::math::guards::Guards;
use crate::math::number::{Float, HUGE, Number, blend};

/// Muon (Jordan et al., 2024), as `torch.optim.Muon`. It steps a matrix along its momentum, with
/// all singular values brought near 1.
///
/// ```text
/// B ← momentum·B + (1 − momentum)·G         (from zero)
/// X ← momentum·B + (1 − momentum)·G         (B alone without nesterov)
/// X ← X / max(‖X‖, eps)                     (Frobenius norm)
/// X ← a·X + (b·A + c·A²)·X, with A = X·Xᵀ   (ns_steps times)
/// W ← W·(1 − lr·weight_decay) − lr·s·X      (s from adjust_lr_fn)
/// ```
///
/// PyTorch iterates in bf16, and fusestep in f32. A tensor of more than two dimensions counts as
/// its rows × the rest. Vectors need a group with another rule, which
/// [`use_muon`](crate::Description::use_muon) arranges.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Muon {
    /// The learning rate. Default 1e-3.
    pub lr: f64,
    /// Decoupled from the gradient. Default 0.1.
    pub weight_decay: f64,
    /// How much of the buffer a step keeps. Default 0.95.
    pub momentum: f64,
    /// Mix the gradient into the direction once more. Default `true`.
    pub nesterov: bool,
    /// a, b and c. Default (3.4445, −4.775, 2.0315).
    pub ns_coefficients: (f64, f64, f64),
    /// The least norm to divide by. Default 1e-7.
    pub eps: f64,
    /// How often to iterate, below 100. Default 5.
    pub ns_steps: u32,
    /// How a matrix's shape scales its step. `None` is [`AdjustLr::Original`], as in PyTorch.
    pub adjust_lr_fn: Option<AdjustLr>,
}

impl Default for Muon {
    fn default() -> Self {
        Self {
            lr: 1e-3,
            weight_decay: 0.1,
            momentum: 0.95,
            nesterov: true,
            ns_coefficients: (3.4445, -4.775, 2.0315),
            eps: 1e-7,
            ns_steps: 5,
            adjust_lr_fn: None,
        }
    }
}

impl Muon {
    pub(crate) fn iteration(&self) -> Iteration {
        Iteration {
            coefficients: self.ns_coefficients.into(),
            steps: self.ns_steps,
            eps: self.eps,
            adjust_lr: self.adjust_lr_fn.unwrap_or(AdjustLr::Original),
        }
    }

    /// An element of the matrix that the iteration starts from, given the buffer before this step.
    #[inline(always)]
    pub(crate) fn start<F: Float>(step: &Step<F>, grad: F, momentum_buffer: F) -> F {
        let [share, ahead, ..] = step.options;
        blend(blend(momentum_buffer, grad, share), grad, ahead)
    }
}

impl Options for Muon {
    type Kernel = Self;

    fn spec(&self) -> Spec {
        let share = 1.0 - self.momentum;
        let options = [share, if self.nesterov { share } else { 0.0 }, self.weight_decay];
        Spec { iteration: Some(self.iteration()), ..Spec::new(self.lr, false, &options) }
    }

    fn check(&self) -> Checked {
        check::factor("weight_decay", self.weight_decay)?;
        check::beta("momentum", self.momentum)?;
        self.iteration().check()
    }

    fn variants() -> Vec<Self> {
        vec![Self {
            nesterov: false,
            ns_coefficients: (2.0, -1.5, 0.5),
            ns_steps: 7,
            adjust_lr_fn: Some(AdjustLr::MatchRmsAdamw),
            ..Self::default()
        }]
    }
}

impl Kernel for Muon {
    const NAME: &str = "muon";
    const SHADER: &str = include_str!("../../shaders/rules/muon.wgsl");
    // The iteration magnifies weak directions hundreds of times, and 8-bit noise with them.
    const STATE: &[StateArray] =
        &[StateArray::signed("momentum_buffer").narrowest(StateFormat::Bf16)];
    const ITERATES: bool = true;

    fn prepare([_, _, weight_decay, ..]: [f64; 8], tick: Tick, _: &mut [f64; 2]) -> [f64; 4] {
        padded(&[tick.lr, tick.lr * weight_decay])
    }

    #[inline(always)]
    fn apply<N: Number>(
        step: &Step<N::Scalar>,
        guards: &mut Guards<N>,
        direction: N,
        grad: N,
        mut x: Values<N>,
    ) -> Values<N> {
        let ([share, ..], [lr, decay, ..]) = (step.options, step.scalars);
        let [momentum_buffer, ..] = &mut x.state;
        *momentum_buffer = blend(*momentum_buffer, grad, share);
        let decayed = guards.within(x.weight.add_scaled(x.weight, -decay), HUGE);
        x.weight = decayed.add_scaled(direction, -lr);
        x
    }
}
