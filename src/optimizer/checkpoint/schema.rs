//! What a checkpoint holds, and under which keys. `docs/checkpoints.md` is the specification.

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::container::{Container, check_version, invalid};
use crate::error::Result;
use crate::files::header::{Entry, check_text_size, dtype_of};
use crate::model::description::Description;
use crate::model::group::{Group, GroupId};
use crate::model::layout::{Array, Coding};
use crate::model::options::{DynamicScale, StepOptions};
use crate::model::tensor::Tensor;
use crate::rules::declaration::StateArray;
use crate::step::status::Status;

pub(crate) const MANIFEST_KEY: &str = "manifest";

/// Everything that is not an array.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Manifest {
    #[serde(default = "first_version")]
    pub version: u32,
    /// A checkpoint that comes from PyTorch has none.
    pub options: Option<StepOptions>,
    pub progress: Progress,
    /// The schedule's factor for the next step, so that other programs need not work it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule_factor: Option<f64>,
    /// A removed group leaves a gap.
    pub groups: Vec<Option<SavedGroup>>,
    pub tensors: Vec<Member>,
    /// The options of a converted run's `GradScaler`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scaler: Option<DynamicScale>,
    /// The converter's notes for the way back. An optimizer saves again what it has loaded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<serde_json::Value>,
}

/// The manifest of version 1 does not state its version.
fn first_version() -> u32 {
    1
}

impl Manifest {
    pub fn read(container: &mut Container) -> Result<Self> {
        /// All that can be known of a later version's manifest.
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let held = container.get(MANIFEST_KEY).ok_or_else(|| {
            invalid("it is a safetensors file without a `manifest`; for one of weights alone, use `load_weights`")
        })?;
        check_text_size("manifest", held.bytes.end - held.bytes.start)?;
        let slot = container.require(&Entry::manifest(held.entry.shape.clone()))?;
        let text = container.read_whole(slot)?;
        if let Ok(Versioned { version }) = serde_json::from_slice(&text) {
            check_version(version)?;
        }
        let mut manifest: Self = serde_json::from_slice(&text)
            .map_err(|error| invalid(format_args!("its manifest cannot be read: {error}")))?;
        if manifest.version == 1 {
            manifest.progress.schedule_steps = manifest.progress.applied_steps;
        }
        Ok(manifest)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedGroup {
    #[serde(flatten)]
    pub group: Group,
    /// In a converted file the rule's rate is already scheduled, and this is the rate before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub initial_lr: Option<f64>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Member {
    pub name: String,
    pub shape: Vec<usize>,
    pub group: usize,
    #[serde(default)]
    pub frozen: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lr_scale: Option<f32>,
}

impl From<Member> for Tensor {
    fn from(member: Member) -> Self {
        Self::new(member.name, member.shape).group(GroupId(member.group))
    }
}

/// How far a saved run had come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Progress {
    /// Steps applied.
    pub applied_steps: u32,
    /// The position in the schedule: the steps applied since it last started.
    pub schedule_steps: u32,
    /// Steps skipped.
    pub skipped_steps: u32,
    /// The loss scale, if it is dynamic.
    pub loss_scale: Option<f32>,
    /// Good steps since a dynamic loss scale last changed.
    pub good_steps: u32,
    /// As in [`Report::total_non_finite`](crate::Report::total_non_finite).
    pub total_non_finite: u32,
    /// As in [`Report::invalid_rows`](crate::Report::invalid_rows).
    pub invalid_rows: u32,
}

impl Progress {
    pub(super) fn new(status: &Status, options: &StepOptions) -> Self {
        let report = status.report();
        Self {
            applied_steps: report.applied_steps,
            schedule_steps: status.schedule_steps,
            skipped_steps: report.skipped_steps,
            loss_scale: options.dynamic_scale().map(|_| report.loss_scale),
            good_steps: status.good_steps,
            total_non_finite: report.total_non_finite,
            invalid_rows: report.invalid_rows,
        }
    }

    pub(super) fn status(&self, options: &StepOptions) -> Status {
        let fresh = Status::new(options);
        let (loss_scale, good_steps) = match (self.loss_scale, options.dynamic_scale()) {
            (Some(scale), Some(_)) => (scale, self.good_steps),
            _ => (fresh.loss_scale, 0),
        };
        Status {
            loss_scale,
            good_steps,
            applied_steps: self.applied_steps,
            schedule_steps: self.schedule_steps,
            skipped_steps: self.skipped_steps,
            earlier_non_finite: self.total_non_finite,
            invalid_rows: self.invalid_rows,
            ..fresh
        }
    }
}

impl Entry {
    /// No kind has a slash, so no tensor's name can make two keys equal, or a reserved one.
    pub fn key(tensor: &Tensor, kind: &str) -> String {
        format!("{kind}/{}", tensor.name)
    }

    fn of(tensor: &Tensor, kind: &str, dtype: Dtype, shape: Vec<usize>) -> Self {
        Self { key: Self::key(tensor, kind), dtype, shape }
    }

    pub fn running(tensor: &Tensor, scalar: &StateArray) -> Self {
        Self::of(tensor, scalar.name, Dtype::F32, Vec::new())
    }

    pub fn manifest(shape: Vec<usize>) -> Self {
        Self { key: MANIFEST_KEY.into(), dtype: Dtype::U8, shape }
    }

    pub fn step(tensor: &Tensor) -> Self {
        Self::of(tensor, "step", Dtype::U32, Vec::new())
    }

    pub fn column_rates(tensor: &Tensor) -> Self {
        Self::of(tensor, "column_rates", Dtype::F32, vec![tensor.row_len() as usize])
    }

    pub fn array(description: &Description, tensor: &Tensor, array: Array, coding: Coding) -> Self {
        let (rule, mut shape) = (&description.group_of(tensor).rule, tensor.shape.clone());
        let kind = match array {
            Array::Weights => "weights",
            Array::Grads | Array::Stash => unreachable!("{array:?} is not saved"),
            Array::State(slot) => {
                let kept = rule.arrays_of(&shape)[slot].expect("it is in the tensor's layout");
                shape = rule.shape_of(&kept, &shape);
                kept.name
            }
            Array::Master => "master",
            Array::Average => "average",
            Array::Scales => "scales",
        };
        let bytes = coding.bytes(tensor.elements());
        let (dtype, shape) = match coding {
            Coding::Float(format) => (dtype_of(format), shape),
            Coding::Pooled(_) => (Dtype::F32, shape),
            Coding::Codes => (Dtype::U8, vec![bytes as usize]),
            Coding::Scales => (Dtype::U32, vec![(bytes / 4) as usize]),
        };
        Self::of(tensor, kind, dtype, shape)
    }
}
