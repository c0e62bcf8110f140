//! The table of rules, and what can be asked of any rule.

use serde::{Deserialize, Serialize};

use super::declaration::{ForKernel, Kernel, Options, Spec, Step, Values};
use crate::check::Checked;
use crate::formats::format::StateFormat;
use crate::formats::int8::SignedCode;
use crate::math::number::Float;

macro_rules! rules {
    ($($name:literal => $module:ident::$options:ident,)*) => {
        $(pub use super::$module::$options;)*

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
