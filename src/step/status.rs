//! What a step decides for all tensors. Twins: `shaders/control.wgsl` and `shaders/decide.wgsl`.

use bytemuck::{Pod, Zeroable};

use super::totals::Totals;
use crate::model::options::{MAX_LOSS_SCALE, MIN_LOSS_SCALE, StepOptions};

const UNCHECKED: u32 = 0;
const CHECKED: u32 = 1;
const SKIPPED: u32 = 2;

/// What the optimizer remembers besides its tensors, laid out as on the device.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Status {
    pub loss_scale: f32,
    pub good_steps: u32,
    pub applied_steps: u32,
    pub skipped_steps: u32,
    pub non_finite: u32,
    pub earlier_non_finite: u32,
    pub invalid_rows: u32,
    pub outcome: u32,
    pub norm_fraction: f32,
    pub norm_exponent: i32,
    pub lr_factor: f32,
    pub lr: f32,
    /// Steps applied since the schedule last started.
    pub schedule_steps: u32,
}

pub(crate) struct Decision {
    pub skip: bool,
    pub lr_factor: f64,
    /// Gradients are multiplied by both: the factor that clips a huge norm would underflow.
    pub grad_prescale: f64,
    pub grad_scale: f64,
}

pub(crate) fn saturate(count: u64) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

impl Status {
    pub(crate) fn new(options: &StepOptions) -> Self {
        Self { loss_scale: options.first_loss_scale() as f32, ..Self::zeroed() }
    }

    /// `lr` is the first group's rate, for the report.
    pub(crate) fn decide(&mut self, options: &StepOptions, lr: f64, totals: Totals) -> Decision {
        let skip = totals.non_finite != 0;
        let unscale = options.grad_scale / f64::from(self.loss_scale);
        let root = totals.squares.sqrt();
        let clip =
            options.max_grad_norm.map_or(1.0, |max| (max / (root * unscale + 1e-6)).min(1.0));
        let scale = unscale * clip;
        let grad_prescale = if scale < 1e-30 { 2f64.powi(-64) } else { 1.0 };
        let lr_factor = options.lr_scale * options.schedule.factor(self.schedule_steps);

        self.earlier_non_finite = self.earlier_non_finite.saturating_add(self.non_finite);
        self.non_finite = saturate(totals.non_finite);
        self.outcome = match (skip, options.measures()) {
            (true, _) => SKIPPED,
            (false, true) => CHECKED,
            (false, false) => UNCHECKED,
        };
        self.norm_exponent = (root * unscale).max(f64::MIN_POSITIVE).log2() as i32;
        self.norm_fraction = (root * unscale / 2f64.powi(self.norm_exponent)) as f32;
        self.lr_factor = lr_factor as f32;
        self.lr = (lr * lr_factor) as f32;
        self.applied_steps = self.applied_steps.saturating_add((!skip).into());
        self.schedule_steps = self.schedule_steps.saturating_add((!skip).into());
        self.skipped_steps = self.skipped_steps.saturating_add(skip.into());
        self.adjust_loss_scale(options, skip);
        Decision { skip, lr_factor, grad_prescale, grad_scale: scale / grad_prescale }
    }

    fn adjust_loss_scale(&mut self, options: &StepOptions, skip: bool) {
        let Some(dynamic) = options.dynamic_scale() else { return };
        self.good_steps = self.good_steps.saturating_add(1);
        if skip || self.good_steps >= dynamic.growth_interval {
            let factor = if skip { dynamic.backoff_factor } else { dynamic.growth_factor };
            let scale = self.loss_scale * factor as f32;
            self.loss_scale = scale.clamp(MIN_LOSS_SCALE as f32, MAX_LOSS_SCALE as f32);
            self.good_steps = 0;
        }
    }

    pub(crate) fn report(&self) -> Report {
        let norm = f64::from(self.norm_fraction) * 2f64.powi(self.norm_exponent);
        Report {
            applied_steps: self.applied_steps,
            skipped_steps: self.skipped_steps,
            skipped: self.outcome == SKIPPED,
            non_finite: self.non_finite,
            total_non_finite: self.earlier_non_finite.saturating_add(self.non_finite),
            grad_norm: (self.outcome == CHECKED).then_some(norm),
            loss_scale: self.loss_scale,
            lr: self.lr,
            lr_factor: self.lr_factor,
            invalid_rows: self.invalid_rows,
        }
    }
}

/// How the last step went, with totals for the run. Counts stop at `u32::MAX`.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Steps applied so far.
    pub applied_steps: u32,
    /// Steps skipped so far.
    pub skipped_steps: u32,
    /// Whether the last step was skipped.
    pub skipped: bool,
    /// Gradient elements that were infinite or NaN in the last step.
    pub non_finite: u32,
    /// The same over all steps, so that none is missed between two reports.
    pub total_non_finite: u32,
    /// The gradient norm after unscaling and before clipping. `None` if the step was skipped or
    /// did not [measure](StepOptions::measures).
    pub grad_norm: Option<f64>,
    /// The scale for the next backward pass; 1 without loss scaling.
    pub loss_scale: f32,
    /// The first group's learning rate in the last step.
    pub lr: f32,
    /// What the schedule and `lr_scale` multiplied every rate by in the last step.
    pub lr_factor: f32,
    /// Rows that started fresh in a resize because their origin was out of range.
    pub invalid_rows: u32,
}
