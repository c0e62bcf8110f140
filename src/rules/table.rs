//! The table of rules, and what can be asked of any rule.

use serde::{Deserialize, Serialize};

use super::declaration::{
    Declaration, Extent, ForKernel, MAX_ARRAYS, MAX_RUNNING, Options, Spec, StateArray,
};
use super::iteration::Product;
use super::pool::{Pool, Pooling};
use crate::check::Checked;
use crate::formats::format::StateFormat;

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

            #[inline(always)]
            pub(crate) fn for_kernel<F: ForKernel>(&self, code: F) -> F::Output {
                match self {
                    $(Self::$options(_) => code.call::<<$options as Options>::Kernel>(),)*
                }
            }

            pub(crate) fn declaration(&self) -> &'static Declaration {
                match self {
                    $(Self::$options(_) => &const { Declaration::of::<<$options as Options>::Kernel>() },)*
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
    "nadam" => nadam::NAdam,
    "radam" => radam::RAdam,
    "adamax" => adamax::Adamax,
    "rmsprop" => rmsprop::RmsProp,
    "adagrad" => adagrad::Adagrad,
    "adadelta" => adadelta::Adadelta,
    "asgd" => asgd::Asgd,
    "rprop" => rprop::Rprop,
    "adafactor" => adafactor::Adafactor,
    "lamb" => lamb::Lamb,
    "lion" => lion::Lion,
    "schedule_free_adamw" => schedule_free::ScheduleFreeAdamW,
    "muon" => muon::Muon,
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

    /// Each declared array that these options keep, at its place in the declaration.
    pub(crate) fn arrays(&self) -> [Option<&'static StateArray>; MAX_ARRAYS] {
        let (declared, keeps) = (self.declaration().arrays(), self.spec().keeps);
        std::array::from_fn(|slot| {
            declared.get(slot).filter(|array| keeps[slot] || !array.optional)
        })
    }

    pub(crate) fn pooling(&self) -> Option<Pooling> {
        self.declaration().pooling.filter(|_| self.spec().pools)
    }

    /// How a tensor of `shape` shares second moments, if it does.
    pub(crate) fn pool(&self, shape: &[usize]) -> Option<Pool> {
        self.pooling()?.pool(shape)
    }

    /// The [`arrays`](Self::arrays) of a tensor of `shape`, with the moments of its pool.
    pub(crate) fn arrays_of(&self, shape: &[usize]) -> [Option<StateArray>; MAX_ARRAYS] {
        let mut arrays = self.arrays().map(Option::<&_>::copied);
        if let Some(Pooling { slot, rows, columns }) =
            self.pooling().filter(|pooling| pooling.pool(shape).is_some())
        {
            let moments = |name, extent| StateArray::non_negative(name).one_per(extent).in_f32();
            arrays[slot] = Some(moments(rows, Extent::Row));
            arrays[slot + 1] = columns.map(|name| moments(name, Extent::Column));
        }
        arrays
    }

    /// The shape of one of the arrays of a tensor of `shape`. A pooled dimension has size 1.
    pub(crate) fn shape_of(&self, array: &StateArray, shape: &[usize]) -> Vec<usize> {
        let (mut shape, len) = (shape.to_vec(), shape.len());
        match array.extent {
            Extent::Element => {}
            Extent::Row if self.is_factored() => shape[len - 1] = 1,
            Extent::Row => shape[1..].fill(1),
            Extent::Column => shape[len - 2] = 1,
            Extent::Tensor => shape.clear(),
        }
        shape
    }

    fn is_factored(&self) -> bool {
        self.pooling().is_some_and(|pooling| pooling.columns.is_some())
    }

    /// Whether an element's step depends on the whole of its tensor, through a norm or a matrix
    /// product. Such a rule gives other results on a tensor that is cut into parts.
    pub fn needs_whole_tensors(&self) -> bool {
        self.surveys() || self.needs_matrices()
    }

    /// Whether a pass before the update finds a factor on each tensor's rate.
    pub(crate) fn surveys(&self) -> bool {
        self.declaration().rate_factor.is_some()
    }

    /// Whether its tensors can have their rows masked and resized.
    pub fn supports_rows(&self) -> bool {
        self.declaration().needs_all_rows.is_none()
    }

    /// Where the running scalars start.
    pub(crate) fn running_starts(&self) -> [f32; MAX_RUNNING] {
        let (starts, first) = (self.spec().starts, self.declaration().arrays().len());
        std::array::from_fn(|index| starts[first + index] as f32)
    }

    /// PyTorch's names for the state that these options keep, besides the step count. Which of them
    /// one tensor has may depend on its shape: see [`state_shapes`](Self::state_shapes).
    pub fn state_names(&self) -> Vec<&'static str> {
        let kept = self.arrays().into_iter().flatten().chain(self.declaration().running());
        let pooled = self.pooling().map(|pooling| [Some(pooling.rows), pooling.columns]);
        let pooled = pooled.into_iter().flatten().flatten();
        let mut names: Vec<_> = kept.map(|array| array.name).chain(pooled).collect();
        names.dedup();
        names
    }

    /// The name and shape of each array of state that these options keep for a tensor of `shape`.
    pub fn state_shapes(&self, shape: &[usize]) -> Vec<(&'static str, Vec<usize>)> {
        let arrays = self.arrays_of(shape);
        let all = arrays.iter().flatten().chain(self.declaration().running());
        all.map(|array| (array.name, self.shape_of(array, shape))).collect()
    }

    /// Whether the weights to evaluate with are others than those that train. See
    /// [`swap_in_evaluation_weights`](crate::Optimizer::swap_in_evaluation_weights).
    pub fn has_evaluation_weights(&self) -> bool {
        self.spec().evaluation.is_some()
    }

    /// Whether it takes only tensors of at least two dimensions, without masks or column rates.
    pub fn needs_matrices(&self) -> bool {
        self.declaration().iterates
    }

    /// The floating-point operations in the matrix products of one step of a `rows` × `columns`
    /// matrix. Of a symmetric product, one triangle counts. It is zero for a rule without products.
    pub fn product_operations(&self, rows: usize, columns: usize) -> u64 {
        let products = self.spec().iteration.map(|of| of.products([rows, columns]).0);
        products.iter().flatten().map(Product::operations).fold(0, u64::saturating_add)
    }

    /// The rule's name and its arrays. Rules with equal labels can take over each other's state.
    pub(crate) fn state_label(&self) -> String {
        let by_row = self.pooling().is_some() && !self.is_factored();
        let kind = if by_row { "row moments and " } else { "" };
        format!("{} with {kind}state {:?}", self.name(), self.state_names())
    }

    /// The narrowest state format that is safe with these options.
    pub(crate) fn narrowest(&self) -> StateFormat {
        let kept = self.arrays().into_iter().flatten();
        // 8-bit state codes the mean against a mean square of its own.
        let limit = if self.pooling().is_some() { StateFormat::Bf16 } else { StateFormat::Int8 };
        kept.map(|array| array.narrowest).fold(limit, Ord::min)
    }

    /// Whether these options can keep their state in `format`.
    pub fn supports(&self, format: StateFormat) -> bool {
        format <= self.narrowest()
    }
}
