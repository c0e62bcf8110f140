//! What one check consists of.

use super::placement::Placement;
use crate::formats::format::StateFormat;
use crate::gpu::shape::KernelShape;
use crate::model::description::Description;
use crate::model::group::Group;
use crate::model::options::{LossScale, StepOptions};
use crate::model::precision::{Precision, Rounding};
use crate::model::schedule::Decay;
use crate::model::tensor::{Storage, Tensor};
use crate::rules::table::Rule;

/// One run: a group, step options, and seeded random data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Check {
    /// The rule and formats under test.
    pub group: Group,
    /// The step options under test.
    pub options: StepOptions,
    /// Whether a tensor gets a new mask and new column rates in every step.
    pub rows: bool,
    /// Whether that tensor is resized halfway through.
    pub resizes: bool,
    /// Whether tensors are added and removed on the way, and the state changes its format.
    pub changes: bool,
    /// How many steps to run.
    pub steps: u32,
    /// The tensors.
    pub tensors: Tensors,
    /// The size of the gradients.
    pub gradients: Gradients,
    /// Where weights and gradients lie. Like the next two, only [`run_on`](Self::run_on) uses it.
    pub placement: Placement,
    /// A limit on bindings, below the device's own.
    pub binding_bytes: Option<u64>,
    /// A kernel shape in place of the device's own.
    pub shape: Option<KernelShape>,
}

/// The tensors of a [`Check`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tensors {
    /// One with rows, an empty one, one of several chunks, a short one, and one that is often frozen.
    #[default]
    Few,
    /// More than one dispatch can bind, if each has its own buffers.
    Dozens,
    /// More than the kernels that decide a step take in one round.
    Thousand,
    /// One with more than 65,535 chunks of 32 elements.
    Large,
}

/// The gradients of a [`Check`]. In its third step, some are infinite or NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gradients {
    /// Up to the loss scale.
    #[default]
    Ordinary,
    /// So large that every element needs its guards.
    Huge,
    /// Of two sizes, whose squares may overflow and which both count toward the norm.
    Mixed,
}

impl Check {
    /// 20 steps of `group`, with no step options.
    pub fn new(group: Group) -> Self {
        Self {
            group,
            options: StepOptions::default(),
            rows: false,
            resizes: false,
            changes: false,
            steps: 20,
            tensors: Tensors::default(),
            gradients: Gradients::default(),
            placement: Placement::default(),
            binding_bytes: None,
            shape: None,
        }
    }

    /// Whether it is about bindings or kernel shapes, which the CPU path does not have.
    pub fn needs_gpu(&self) -> bool {
        self.placement != Placement::Owned
            || self.shape.is_some()
            || (self.binding_bytes.is_some() && !self.resizes)
    }

    /// The rule, the options that differ from its defaults, the formats and the features.
    pub fn name(&self) -> String {
        let rule = self.group.rule;
        let fields = |rule: Option<Rule>| match serde_json::to_value(rule) {
            Ok(serde_json::Value::Object(fields)) => fields,
            _ => serde_json::Map::new(),
        };
        let defaults = fields(Rule::named(rule.name()).map(|default| default.with_lr(rule.lr())));
        let changed: Vec<_> = fields(Some(rule))
            .into_iter()
            .filter(|(key, value)| defaults.get(key) != Some(value))
            .map(|(key, _)| key)
            .collect();
        let mut name = rule.name().to_owned();
        if !changed.is_empty() {
            name += &format!("({})", changed.join(", "));
        }
        if self.group.precision != Precision::default() {
            name += &format!(" {}", self.group.precision);
        }
        self.features().fold(name, |name, feature| format!("{name} +{feature}"))
    }

    fn features(&self) -> impl Iterator<Item = String> {
        let options = self.options;
        let step = match (options.ema_decay, options.loss_scale, options.schedule.decay) {
            (Some(_), ..) => Some("training".into()),
            (_, Some(LossScale::Fixed(scale)), _) => Some(format!("loss scale {scale:e}")),
            (.., Decay::Linear { .. }) => Some("linear decay".into()),
            (.., Decay::Exponential { .. }) => Some("exponential decay".into()),
            (.., Decay::Segments(segments)) => Some(match segments.restarts() {
                None => "segments".into(),
                Some(restarts) if restarts.stretch == 1 => "restarts".into(),
                Some(_) => "stretched restarts".into(),
            }),
            _ => options.max_grad_norm.map(|_| "clip".into()),
        };
        let words = [
            (self.group.precision.rounding == Rounding::Nearest).then_some("rounding to nearest"),
            self.rows.then_some("rows"),
            self.resizes.then_some("resized"),
            self.changes.then_some("changed"),
            options.statistics.then_some("statistics"),
            (self.gradients == Gradients::Huge).then_some("huge gradients"),
            (self.gradients == Gradients::Mixed).then_some("mixed huge gradients"),
            (self.tensors == Tensors::Thousand).then_some("1100 tensors"),
            self.placement.name(),
            self.binding_bytes.map(|_| "small bindings"),
        ];
        let shape = self.shape.map(|shape| format!("shape {}x{}", shape.threads, shape.rounds));
        step.into_iter().chain(words.into_iter().flatten().map(String::from)).chain(shape)
    }

    /// What to make the optimizer under test from. It owns every tensor.
    pub fn description(&self) -> Description {
        self.describe(Storage::Owned)
    }

    pub(super) fn describe(&self, storage: Storage) -> Description {
        let numbered = |count: usize, len: fn(usize) -> usize| {
            (0..count).map(|index| Tensor::new(index.to_string(), [len(index)])).collect()
        };
        // A browser cannot write a borrowed 16-bit tensor of odd length from the host.
        let odd = usize::from(!cfg!(target_family = "wasm") || self.placement == Placement::Owned);
        let row_len = if self.group.precision.state == StateFormat::Int8 { 32 } else { 10 };
        let tensors = match self.tensors {
            // Rows and columns of several parts. With `rows`, quads also span rows and matrices.
            Tensors::Few if self.group.rule.pooling().is_some() => vec![
                Tensor::new("rows", [300, if self.rows { 10 } else { 12 }]),
                Tensor::new("empty", [0]),
                Tensor::new("long", [34, 520]),
                Tensor::new("short", [130 + odd]),
                Tensor::new("resting", [30 + odd, 3, if self.rows { 3 } else { 4 }]),
            ],
            // Tall, empty, wide with several tiles, nearly square, and with a sum that is split.
            Tensors::Few if self.group.rule.needs_matrices() => vec![
                Tensor::new("rows", [150, 10]),
                Tensor::new("empty", [0, 3]),
                Tensor::new("long", [66 + odd, 7, 13]),
                Tensor::new("short", [14 + odd, 13]),
                Tensor::new("resting", [1, 8258 + odd]),
            ],
            Tensors::Dozens if self.group.rule.needs_matrices() => {
                let matrix = |index: usize| Tensor::new(index.to_string(), [4 + index % 2, 62]);
                (0..40).map(matrix).collect()
            }
            Tensors::Few => vec![
                Tensor::new("rows", [6000 / row_len, row_len]),
                Tensor::new("empty", [0]),
                Tensor::new("long", [20_482 + odd]),
                Tensor::new("short", [130 + odd]),
                Tensor::new("resting", [258 + odd]),
            ],
            Tensors::Dozens => numbered(70, |index| 100 + 2 * index),
            Tensors::Thousand => numbered(1100, |index| 64 + index % 9),
            Tensors::Large => numbered(1, |_| 65_537 * 32 + 5),
        };
        let mut description = Description::new(self.group);
        description.options = self.options;
        for tensor in tensors {
            description.add_tensor(tensor.storage(storage));
        }
        description
    }
}
