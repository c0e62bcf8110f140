use serde::{Deserialize, Serialize};

use super::declaration::{Kernel, Options, Spec, StateArray, Step, Tick, Values, padded};
use crate::check;
use crate::check::Checked;
use crate::formats::format::StateFormat;
use crate::math::guards::Guards;
use crate::math::number::Number;

/// Resilient backpropagation (Riedmiller and Braun, 1993), as `torch.optim.Rprop`.
/// `docs/rules.md` has the equations.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rprop {
    /// The length of the first step. From then on each element adapts its own. Default 1e-2.
    pub lr: f64,
    /// The factors on a step's length where the gradient's sign changes, and where it stays.
    /// Default (0.5, 1.2).
    pub etas: (f64, f64),
    /// The shortest and the longest step. Default (1e-6, 50).
    pub step_sizes: (f64, f64),
    /// Climb the gradient instead of descending it.
    pub maximize: bool,
}

impl Default for Rprop {
    fn default() -> Self {
        Self { lr: 1e-2, etas: (0.5, 1.2), step_sizes: (1e-6, 50.0), maximize: false }
    }
}

impl Options for Rprop {
    type Kernel = Self;

    fn spec(&self) -> Spec {
        let options = [self.etas.0, self.etas.1 - 1.0, self.step_sizes.0, self.step_sizes.1];
        Spec { starts: padded(&[0.0, self.lr]), ..Spec::new(self.lr, self.maximize, &options) }
    }

    fn check(&self) -> Checked {
        let (etas @ (shrink, grow), (shortest, longest)) = (self.etas, self.step_sizes);
        let problem = format_args!("is {etas:?}, but must be between 0 and 1, and above 1");
        check::that("etas", 0.0 < shrink && shrink < 1.0 && 1.0 < grow, problem)?;
        check::factor("etas[1]", grow)?;
        check::factor("step_sizes[1]", longest)?;
        check::between("step_sizes[0]", shortest, 0.0, longest)
    }

    fn variants() -> Vec<Self> {
        let bounded = Self { etas: (0.4, 1.5), step_sizes: (2e-3, 0.03), ..Self::default() };
        vec![Self { maximize: true, ..bounded }]
    }
}

impl Kernel for Rprop {
    const NAME: &str = "rprop";
    const SHADER: &str = include_str!("../../shaders/rules/rprop.wgsl");
    const NEEDS_ALL_ROWS: Option<&str> =
        Some("starts every row's step size from the tensor's first rate");
    const STATE: &[StateArray] = &[
        // In 8 bits a small gradient beside large ones would lose its sign.
        StateArray::signed("prev").narrowest(StateFormat::Bf16),
        StateArray::non_negative("step_size").narrowest(StateFormat::Bf16),
    ];

    fn prepare(_: [f64; 8], tick: Tick, _: &mut [f64; 2]) -> [f64; 4] {
        // Only the first step takes the rate, which a schedule may have changed by then.
        padded(&if tick.count == 1.0 { [0.0, tick.lr] } else { [1.0, 0.0] })
    }

    #[inline(always)]
    fn apply<N: Number>(
        step: &Step<N::Scalar>,
        _: &mut Guards<N>,
        column: N,
        grad: N,
        mut x: Values<N>,
    ) -> Values<N> {
        let ([shrink, growth, shortest, longest, ..], [kept, start, ..]) =
            (step.options, step.scalars);
        let ([prev, step_size, _], zero) = (&mut x.state, grad.constant(0.0));
        // The product of the two gradients could underflow.
        let (sign, size) = (grad.sign(), step_size.times(kept).plus(start));
        let agreement = sign * *prev;
        let size = zero.if_less(agreement, size.add_scaled(size, growth), size);
        let size = agreement.if_less(zero, size.times(shrink), size);
        *step_size = size.at_least(grad.splat_like(shortest)).at_most(grad.splat_like(longest));
        *prev = agreement.if_less(zero, zero, grad);
        x.weight = x.weight - column * agreement.if_less(zero, zero, sign) * *step_size;
        x
    }
}
