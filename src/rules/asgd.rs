use serde::{Deserialize, Serialize};

use super::declaration::{Extent, Kernel, Options, Spec, StateArray, Step, Tick, Values, padded};
use crate::check;
use crate::check::Checked;
use crate::math::guards::Guards;
use crate::math::number::{HUGE, Number, blend};

/// Averaged SGD (Polyak and Juditsky, 1992), as `torch.optim.ASGD`. The average is the state `ax`.
/// `docs/rules.md` has the equations.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Asgd {
    /// The learning rate. Default 1e-2.
    pub lr: f64,
    /// Decays both the weights and the rate. Default 1e-4.
    pub lambd: f64,
    /// The power with which the rate falls. Default 0.75.
    pub alpha: f64,
    /// The step at which averaging starts. Default 1e6.
    pub t0: f64,
    /// The L2 penalty. Default 0.
    pub weight_decay: f64,
    /// Climb the gradient instead of descending it.
    pub maximize: bool,
}

impl Default for Asgd {
    fn default() -> Self {
        Self { lr: 1e-2, lambd: 1e-4, alpha: 0.75, t0: 1e6, weight_decay: 0.0, maximize: false }
    }
}

impl Options for Asgd {
    type Kernel = Self;

    fn spec(&self) -> Spec {
        let options = [self.weight_decay + self.lambd, self.lambd, self.alpha, self.t0];
        Spec { starts: padded(&[0.0, self.lr, 1.0]), ..Spec::new(self.lr, self.maximize, &options) }
    }

    fn check(&self) -> Checked {
        check::factor("lambd", self.lambd)?;
        check::factor("alpha", self.alpha)?;
        check::between("t0", self.t0, 0.0, HUGE)?;
        check::factor("weight_decay", self.weight_decay)
    }

    fn variants() -> Vec<Self> {
        let early = Self { lambd: 0.5, t0: 3.0, ..Self::default() };
        vec![Self { weight_decay: 0.1, maximize: true, ..early }]
    }
}

impl Kernel for Asgd {
    const NAME: &str = "asgd";
    const SHADER: &str = include_str!("../../shaders/rules/asgd.wgsl");
    const NEEDS_ALL_ROWS: Option<&str> = Some("averages every row over all of the tensor's steps");
    const STATE: &[StateArray] = &[
        // An average over many steps moves by less than 16 bits can hold.
        StateArray::signed("ax").in_f32(),
        StateArray::non_negative("eta").one_per(Extent::Tensor),
        StateArray::non_negative("mu").one_per(Extent::Tensor),
    ];

    fn prepare(options: [f64; 8], tick: Tick, [eta, mu]: &mut [f64; 2]) -> [f64; 4] {
        let [_, lambd, alpha, t0, ..] = options;
        // As in PyTorch, each step uses the rate and the share that the one before has left.
        let scalars = padded(&[if tick.count == 1.0 { tick.lr } else { *eta }, mu.min(1.0)]);
        *eta = tick.lr / (1.0 + lambd * tick.lr * tick.count).powf(alpha);
        *mu = 1.0 / (tick.count - t0).max(1.0);
        scalars
    }

    #[inline(always)]
    fn apply<N: Number>(
        step: &Step<N::Scalar>,
        guards: &mut Guards<N>,
        column: N,
        grad: N,
        mut x: Values<N>,
    ) -> Values<N> {
        let ([decay, ..], [rate, share, ..]) = (step.options, step.scalars);
        let [ax, ..] = &mut x.state;
        let direction = guards.within(grad.add_scaled(x.weight, decay), HUGE);
        x.weight = guards.within(x.weight.add_product(column.times(-rate), direction), HUGE);
        *ax = blend(*ax, x.weight, share);
        x
    }
}
