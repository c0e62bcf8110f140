//! The update rules: their options, and one implementation of each that is generic over the
//! number type. Each has a twin of the same name in `shaders/rules`.

mod adagrad;
mod adam;
mod lion;
pub(crate) mod math;
mod momentum;
mod rmsprop;
mod sgd;

use serde::{Deserialize, Serialize};

use crate::StateFormat;
use crate::check::Checked;
use crate::formats::int8::SignedCode;
pub use math::Float;
use math::{Guards, Number};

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
    fn new(lr: f64, maximize: bool, given: &[f64], keeps: [bool; 3]) -> Self {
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

macro_rules! rules {
    ($($name:literal => $module:ident::$options:ident,)*) => {
        $(pub use $module::$options;)*

        /// An update rule with its options. Each options struct converts into it.
        #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(tag = "rule")]
        #[non_exhaustive]
        pub enum Rule {
            $(
                #[doc = concat!("See [`", stringify!($options), "`].")]
                #[serde(rename = $name)]
                $options($options),
            )*
        }

        $(impl From<$options> for Rule {
            fn from(options: $options) -> Self {
                Self::$options(options)
            }
        })*

        impl Rule {
            /// Every rule, with its default options.
            pub fn all() -> Vec<Self> {
                vec![$($options::default().into()),*]
            }

            /// The name that files and the command line use.
            pub fn name(&self) -> &'static str {
                match self { $(Self::$options(_) => $name,)* }
            }

            /// The same rule with another learning rate.
            #[must_use]
            pub fn with_lr(self, lr: f64) -> Self {
                match self { $(Self::$options(options) => $options { lr, ..options }.into(),)* }
            }

            /// Every rule with its defaults, and with further settings that reach each branch.
            pub fn variants() -> Vec<Self> {
                let mut all = Vec::new();
                $(
                    all.push($options::default().into());
                    all.extend($options::variants().into_iter().map(Self::from));
                )*
                all
            }

            pub(crate) fn spec(&self) -> Spec {
                match self { $(Self::$options(options) => options.spec(),)* }
            }

            pub(crate) fn check(&self) -> Checked {
                crate::check::factor("lr", self.lr())?;
                match self { $(Self::$options(options) => options.check(),)* }
            }

            pub(crate) fn for_kernel<F: ForKernel>(&self, code: F) -> F::Output {
                match self {
                    $(Self::$options(_) => code.call::<<$options as Options>::Kernel>(),)*
                }
            }

            pub(crate) fn signed_code(&self) -> SignedCode {
                match self { $(Self::$options(_) => <$options as Options>::Kernel::SIGNED_CODE,)* }
            }

            pub(crate) fn source(&self) -> (&'static str, [Option<&'static str>; 3]) {
                match self {
                    $(Self::$options(_) => {
                        type Maths = <$options as Options>::Kernel;
                        (Maths::SHADER, Maths::STATE)
                    })*
                }
            }
        }
    };
}

rules! {
    "sgd" => sgd::Sgd,
    "momentum" => momentum::Momentum,
    "adam" => adam::Adam,
    "adamw" => adam::AdamW,
    "rmsprop" => rmsprop::RmsProp,
    "adagrad" => adagrad::Adagrad,
    "lion" => lion::Lion,
}

impl Rule {
    /// The rule called `name` in any letter case, with its default options.
    pub fn named(name: &str) -> Option<Self> {
        Self::all().into_iter().find(|rule| rule.name().eq_ignore_ascii_case(name))
    }

    /// The learning rate.
    pub fn lr(&self) -> f64 {
        self.spec().lr
    }

    /// PyTorch's names for the first, second and third state, where these options keep them.
    pub fn state_names(&self) -> [Option<&'static str>; 3] {
        let (names, keeps) = (self.source().1, self.spec().keeps);
        std::array::from_fn(|slot| names[slot].filter(|_| keeps[slot]))
    }

    /// The rule's name and its arrays. Rules with equal labels can take over each other's state.
    pub(crate) fn state_label(&self) -> String {
        let names: Vec<_> = self.state_names().into_iter().flatten().collect();
        format!("{} with state {names:?}", self.name())
    }

    /// Whether these options can keep their state in `format`.
    pub fn supports(&self, format: StateFormat) -> bool {
        format <= self.spec().narrowest
    }

    /// Applies the rule to one element in its step number `count`, which starts at 1.
    ///
    /// ```
    /// use fusestep::{Rule, Sgd, Values};
    ///
    /// let rule = Rule::from(Sgd { lr: 0.5, ..Sgd::default() });
    /// let start = Values { weight: 3.0_f64, ..Values::default() };
    /// assert_eq!(rule.apply(1, 2.0, start).weight, 2.0);
    /// ```
    pub fn apply<T: Float>(&self, count: u32, grad: T, old: Values<T>) -> Values<T> {
        struct Apply<T>(Step<T>, T, T, Values<T>);
        impl<T: Float> ForKernel for Apply<T> {
            type Output = Values<T>;

            fn call<K: Kernel>(self) -> Values<T> {
                K::apply(&self.0, self.1, self.2, self.3)
            }
        }
        let spec = self.spec();
        let grad = if spec.maximize { -grad } else { grad };
        self.for_kernel(Apply(spec.step(count), T::of(spec.lr), grad, old))
    }
}
