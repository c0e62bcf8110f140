//! What a step decides for all tensors. Twins: `shaders/control.wgsl` and `shaders/decide.wgsl`.

use bytemuck::{Pod, Zeroable};

use super::totals::Totals;
use crate::model::options::{MAX_LOSS_SCALE, MIN_LOSS_SCALE, StepOptions};

/// How a step ended: applied without measuring, applied after measuring, or skipped.
pub(crate) const UNCHECKED: u32 = 0;
pub(crate) const CHECKED: u32 = 1;
pub(crate) const SKIPPED: u32 = 2;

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
    /// The last step's limit on the norm, or zero.
    pub max_grad_norm: f32,
    /// One if the last step had statistics on.
    pub statistics: u32,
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

fn clip_factor(max_norm: Option<f64>, norm: f64) -> f64 {
    max_norm.map_or(1.0, |max| (max / (norm + 1e-6)).min(1.0))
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
        let scale = unscale * clip_factor(options.max_grad_norm, root * unscale);
        let grad_prescale = if scale < 1e-30 { 2f64.powi(-64) } else { 1.0 };
        let lr_factor = options.lr_scale * options.schedule.factor(self.schedule_steps);

        self.earlier_non_finite = self.earlier_non_finite.saturating_add(self.non_finite);
        self.non_finite = saturate(totals.non_finite);
        self.outcome = match (skip, options.measures()) {
            (true, _) => SKIPPED,
            (false, true) => CHECKED,
            (false, false) => UNCHECKED,
        };
        self.set_norm(root * unscale);
        self.max_grad_norm = options.max_grad_norm.unwrap_or(0.0) as f32;
        self.statistics = options.statistics.into();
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

    pub(crate) fn set_norm(&mut self, norm: f64) {
        self.norm_exponent = norm.max(f64::MIN_POSITIVE).log2() as i32;
        self.norm_fraction = (norm / 2f64.powi(self.norm_exponent)) as f32;
    }

    fn norm(&self) -> f64 {
        f64::from(self.norm_fraction) * 2f64.powi(self.norm_exponent)
    }

    /// What clipping by norm multiplied the last step's gradients by.
    pub(crate) fn clip_factor(&self) -> f64 {
        clip_factor(Some(self.max_grad_norm.into()).filter(|&max| max > 0.0), self.norm())
    }

    pub(crate) fn has_statistics(&self) -> bool {
        self.statistics != 0 && self.outcome != SKIPPED
    }

    /// Whether the gradient norm must come from each tensor's statistics.
    pub(crate) fn needs_counters(&self) -> bool {
        self.has_statistics() && self.outcome == UNCHECKED
    }

    pub(crate) fn report(&self) -> Report {
        Report {
            applied_steps: self.applied_steps,
            skipped_steps: self.skipped_steps,
            skipped: self.outcome == SKIPPED,
            non_finite: self.non_finite,
            total_non_finite: self.earlier_non_finite.saturating_add(self.non_finite),
            grad_norm: (self.outcome == CHECKED).then_some(self.norm()),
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
    /// The gradient norm after unscaling and before clipping. `None` if the step was skipped, or
    /// neither [measured](StepOptions::measures) nor kept [statistics](StepOptions::statistics).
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
