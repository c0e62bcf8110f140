//! What a rule declares, and what the backends give it.

use crate::check::Checked;
use crate::formats::format::StateFormat;
use crate::formats::int8::SignedCode;
use crate::math::guards::Guards;
use crate::math::number::{Float, Number};

/// One element: its weight and up to three values of state, in the order of
/// [`Rule::state_names`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Values<T> {
    /// The weight.
    pub weight: T,
    /// Signed state, such as a momentum.
    pub first: T,
    /// State that is never negative, such as a mean of squares.
    pub second: T,
    /// Further state, always kept in full precision.
    pub third: T,
}

/// What a rule knows about the tensor's current step.
#[derive(Clone, Copy)]
pub(crate) struct Step<T> {
    /// Counts this step, so it starts at 1.
    pub count: u32,
    /// 1 − β^count for [`Spec::betas`].
    pub correction: [T; 2],
    pub options: [T; OPTION_COUNT],
    pub has_first: bool,
    pub has_third: bool,
    pub guards: Guards,
}

pub(crate) const OPTION_COUNT: usize = 8;

/// A rule's options as the kernels want them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spec {
    pub lr: f64,
    pub maximize: bool,
    /// The fields of the shader's `Options`, in order.
    pub options: [f64; OPTION_COUNT],
    /// How many of them there are.
    pub option_count: usize,
    /// The decay rates that need a bias correction.
    pub betas: [f64; 2],
    /// Which of [`Kernel::STATE`] these options need.
    pub keeps: [bool; 3],
    pub initial_second: f64,
    /// The narrowest state format that is safe with these options.
    pub narrowest: StateFormat,
    /// Whether the step is a sign, which rounding can flip.
    pub takes_sign: bool,
}

impl Spec {
    pub fn new(lr: f64, maximize: bool, given: &[f64], keeps: [bool; 3]) -> Self {
        let mut options = [0.0; OPTION_COUNT];
        options[..given.len()].copy_from_slice(given);
        let narrowest = StateFormat::Int8;
        Self {
            lr,
            maximize,
            options,
            option_count: given.len(),
            betas: [0.0; 2],
            keeps,
            initial_second: 0.0,
            narrowest,
            takes_sign: false,
        }
    }

    pub fn step<T: Float>(&self, count: u32) -> Step<T> {
        let correct = |beta: f64| T::of(-(f64::from(count.max(1)) * beta.ln()).exp_m1());
        Step {
            count,
            correction: self.betas.map(correct),
            options: self.options.map(T::of),
            has_first: self.keeps[0],
            has_third: self.keeps[2],
            guards: Guards::On,
        }
    }
}

/// The maths of a rule.
pub(crate) trait Kernel {
    const SHADER: &str;
    /// PyTorch's names for the first, second and third state, where the rule can have them.
    const STATE: [Option<&str>; 3];
    /// Whether some options do without the first.
    const OPTIONAL_FIRST: bool = false;
    /// How 8-bit state codes the first.
    const SIGNED_CODE: SignedCode = SignedCode::Fine;

    /// With the guards off, a gradient that is not finite, and any value that a guard would have
    /// changed, must make one of the results NaN or larger than 1e10.
    fn apply<N: Number>(step: &Step<N::Scalar>, lr: N, grad: N, old: Values<N>) -> Values<N>;
}

/// The options of a rule.
pub(crate) trait Options: Default + Sized {
    type Kernel: Kernel;

    fn spec(&self) -> Spec;
    /// Checks everything but `lr`.
    fn check(&self) -> Checked;
    /// Settings that, with the defaults, reach every branch. Verification runs them all.
    fn variants() -> Vec<Self>;
}

/// Code that is compiled once per kernel and picked at run time.
pub(crate) trait ForKernel {
    type Output;

    fn call<K: Kernel>(self) -> Self::Output;
}
