//! What a rule declares, and what the backends give it. Memory layouts, bindings, checkpoints and
//! tests all follow from the declaration.

use std::hash::{Hash, Hasher};

use super::evaluation::Evaluation;
use super::iteration::Iteration;
use super::pool::Pooling;
use crate::check::Checked;
use crate::formats::format::StateFormat;
use crate::formats::int8::SignedCode;
use crate::math::guards::Guards;
use crate::math::number::Number;

/// The most options that a rule's kernel takes.
pub(crate) const MAX_OPTIONS: usize = 8;
/// The most numbers that a rule derives for one step of one tensor.
pub(crate) const MAX_SCALARS: usize = 4;
/// The most arrays of state, not counting those of [`Extent::Tensor`].
pub(crate) const MAX_ARRAYS: usize = 3;
/// The most values of state with [`Extent::Tensor`].
pub(crate) const MAX_RUNNING: usize = 2;

/// What an array of state has one value for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extent {
    Element,
    /// Rules do not declare this or the next. They follow from a [`Pooling`].
    Row,
    Column,
    /// A running scalar, which [`Kernel::prepare`] updates. These are declared last.
    Tensor,
}

/// One array of a rule's state.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StateArray {
    /// PyTorch's name. It is also the array's name in the shader and in checkpoints.
    pub name: &'static str,
    pub extent: Extent,
    pub signed: bool,
    /// Whether some options do without it.
    pub optional: bool,
    /// The narrowest state format that a group may have while it keeps this array. 8-bit state
    /// codes the first array, which is signed, and its mean square in the second, if there is one.
    pub narrowest: StateFormat,
    /// Whether it is stored in f32 whatever the group's state format is. Only the last may be.
    pub stays_f32: bool,
}

impl StateArray {
    pub const fn signed(name: &'static str) -> Self {
        let (extent, narrowest) = (Extent::Element, StateFormat::Int8);
        Self { name, extent, signed: true, optional: false, narrowest, stays_f32: false }
    }

    pub const fn non_negative(name: &'static str) -> Self {
        Self { signed: false, ..Self::signed(name) }
    }

    pub const fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    pub const fn narrowest(self, narrowest: StateFormat) -> Self {
        Self { narrowest, ..self }
    }

    pub const fn one_per(self, extent: Extent) -> Self {
        Self { extent, ..self }
    }

    pub const fn in_f32(self) -> Self {
        Self { stays_f32: true, ..self }
    }
}

/// One element, or a vector of them: its weight, and its state in the order of [`Kernel::STATE`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Values<N> {
    pub weight: N,
    pub state: [N; MAX_ARRAYS],
}

/// Where a tensor stands in the step that is being prepared.
#[derive(Clone, Copy)]
pub(crate) struct Tick {
    /// Counts this step, so it starts at 1.
    pub count: f64,
    /// The tensor's rate, with the schedule applied.
    pub lr: f64,
}

impl Tick {
    /// The bias correction 1 − β^count, from [`log_beta`].
    pub fn correction(self, log_beta: f64) -> f64 {
        -(self.count * log_beta).exp_m1()
    }
}

/// How a decay rate reaches [`Tick::correction`]. WGSL's `pow` and `log` are too loose for a β near
/// 1, so the host takes the logarithm. The floor keeps that of zero finite.
pub(crate) fn log_beta(beta: f64) -> f64 {
    beta.ln().max(-80.0)
}

/// What a rule knows about the tensor's current step.
#[derive(Clone, Copy)]
pub(crate) struct Step<T> {
    pub options: [T; MAX_OPTIONS],
    /// What [`Kernel::prepare`] gave.
    pub scalars: [T; MAX_SCALARS],
    pub keeps: [bool; MAX_ARRAYS],
}

/// Fills an array up with zeros.
pub(crate) fn padded<const N: usize>(given: &[f64]) -> [f64; N] {
    let mut all = [0.0; N];
    all[..given.len()].copy_from_slice(given);
    all
}

/// A rule's options as the kernels want them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spec {
    pub lr: f64,
    pub maximize: bool,
    /// The fields of the shader's `Options`, in order.
    pub options: [f64; MAX_OPTIONS],
    /// Whether these options keep each optional array of [`Kernel::STATE`].
    pub keeps: [bool; MAX_ARRAYS],
    /// Where each entry of [`Kernel::STATE`] starts.
    pub starts: [f64; MAX_ARRAYS + MAX_RUNNING],
    /// For a rule whose evaluation weights are not the ones that train.
    pub evaluation: Option<Evaluation>,
    /// Whether these options use [`Kernel::POOLING`].
    pub pools: bool,
    /// For a rule that [iterates](Kernel::ITERATES).
    pub iteration: Option<Iteration>,
}

impl Spec {
    /// With all of the state kept, and starting at zero.
    pub fn new(lr: f64, maximize: bool, options: &[f64]) -> Self {
        let (options, keeps, starts) = (padded(options), [true; _], [0.0; _]);
        Self {
            lr,
            maximize,
            options,
            keeps,
            starts,
            evaluation: None,
            pools: false,
            iteration: None,
        }
    }
}

/// The maths of a rule. Its shader has the same two functions, as `prepare_rule` and `apply_rule`.
pub(crate) trait Kernel {
    const NAME: &str;
    const SHADER: &str;
    const STATE: &[StateArray];
    /// Whether the step is the sign of its state, which rounding can flip.
    const TAKES_SIGN: bool = false;
    /// Whether the CPU path compiles all its loops once more for this rule alone, and not only the
    /// one for f32. That saves a few cycles a vector, and costs seconds in every build.
    const HAS_OWN_LOOPS: bool = false;
    /// For a rule that can share second moments among the elements of rows or columns.
    const POOLING: Option<Pooling> = None;
    /// For a rule whose rate depends on norms over the tensor. Its shader has it as `rate_factor`.
    const RATE_FACTOR: Option<RateFactor> = None;
    /// Whether each tensor first goes through an [`Iteration`] as a matrix. [`apply`](Self::apply)
    /// then gets an element of the result in the place of `column`.
    const ITERATES: bool = false;
    /// For a rule that is wrong on rows which miss steps or come late: what it does, in words that
    /// follow its name in the error. It then takes neither masks nor resizing.
    const NEEDS_ALL_ROWS: Option<&str> = None;

    /// Computes what depends only on the tensor's step, once for all its elements. This gives the
    /// fields of the shader's `Scalars`, and moves the running scalars on.
    fn prepare(
        options: [f64; MAX_OPTIONS],
        tick: Tick,
        running: &mut [f64; MAX_RUNNING],
    ) -> [f64; MAX_SCALARS];

    /// Updates an element. `column` is its column's factor on the rate. Given finite values, it
    /// must give finite state and a weight that is not NaN, which is what `guards` are for.
    fn apply<N: Number>(
        step: &Step<N::Scalar>,
        guards: &mut Guards<N>,
        column: N,
        grad: N,
        old: Values<N>,
    ) -> Values<N>;
}

/// Takes the options, and the root mean squares of the weights and of the direction. `norms.rs`
/// explains how those are found.
pub(crate) type RateFactor = fn([f64; MAX_OPTIONS], f64, f64) -> f64;

type Prepare = fn([f64; MAX_OPTIONS], Tick, &mut [f64; MAX_RUNNING]) -> [f64; MAX_SCALARS];

/// A [`Kernel`]'s declaration, as a value.
#[derive(Debug)]
pub(crate) struct Declaration {
    pub name: &'static str,
    pub shader: &'static str,
    pub state: &'static [StateArray],
    pub takes_sign: bool,
    pub has_own_loops: bool,
    pub pooling: Option<Pooling>,
    pub rate_factor: Option<RateFactor>,
    pub iterates: bool,
    pub needs_all_rows: Option<&'static str>,
    pub prepare: Prepare,
}

impl Declaration {
    pub const fn of<K: Kernel>() -> Self {
        let (name, shader, state, takes_sign) = (K::NAME, K::SHADER, K::STATE, K::TAKES_SIGN);
        Self {
            name,
            shader,
            state,
            takes_sign,
            has_own_loops: K::HAS_OWN_LOOPS,
            pooling: K::POOLING,
            rate_factor: K::RATE_FACTOR,
            iterates: K::ITERATES,
            needs_all_rows: K::NEEDS_ALL_ROWS,
            prepare: K::prepare,
        }
    }

    /// The state besides the running scalars.
    pub const fn arrays(&self) -> &'static [StateArray] {
        let mut arrays = self.state;
        while let [rest @ .., StateArray { extent: Extent::Tensor, .. }] = arrays {
            arrays = rest;
        }
        arrays
    }

    pub const fn array(&self, slot: usize) -> Option<&'static StateArray> {
        if slot < self.arrays().len() { Some(&self.state[slot]) } else { None }
    }

    pub fn running(&self) -> &'static [StateArray] {
        &self.state[self.arrays().len()..]
    }

    #[inline(always)]
    pub const fn signed_code(&self) -> SignedCode {
        if self.takes_sign { SignedCode::Wide } else { SignedCode::Fine }
    }
}

impl PartialEq for Declaration {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Declaration {}

impl Hash for Declaration {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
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
