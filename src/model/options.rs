//! What a step does around the update, for all groups together.

use serde::de::{MapAccess, Visitor, value::MapAccessDeserializer};
use serde::{Deserialize, Deserializer, Serialize};

use super::schedule::Schedule;
use crate::check;
use crate::check::Checked;
use crate::math::number::HUGE;

pub(crate) const MIN_LOSS_SCALE: f64 = 1e-12;
pub(crate) const MAX_LOSS_SCALE: f64 = 1e24;

/// The parts of a training step besides the rule. By default all are off.
///
/// Gradients are unscaled, then clipped by norm, then clipped by value. What is in their
/// buffers stays as it is, unless `zero_grads` is set.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StepOptions {
    /// Clip by the L2 norm of all gradients together, as `clip_grad_norm_` does.
    pub max_grad_norm: Option<f64>,
    /// Limit each gradient to this magnitude, as `clip_grad_value_` does.
    pub max_grad_value: Option<f64>,
    /// The factor by which the gradients are too large.
    pub loss_scale: Option<LossScale>,
    /// Skip the whole step on a non-finite gradient. Norm clipping and
    /// loss scaling imply this. Otherwise such a gradient only leaves its own element alone.
    pub skip_non_finite: bool,
    /// Multiplies every gradient: 1/n after accumulating n batches. Default 1.
    pub grad_scale: f64,
    /// Zero every gradient, even in a step that is skipped, in frozen tensors and in hidden rows.
    pub zero_grads: bool,
    /// Warm-up and decay of every group's learning rate.
    pub schedule: Schedule,
    /// Multiplies every learning rate, for a schedule of your own. Default 1.
    pub lr_scale: f64,
    /// Keep a moving average of the weights with this decay. The first applied step starts it.
    pub ema_decay: Option<f64>,
    /// Seeds stochastic rounding.
    pub seed: u32,
    /// Keep each tensor's [norms](crate::Statistics), and report the norm of all gradients. They
    /// come from the update itself, which reads nothing more for them.
    pub statistics: bool,
}

impl Default for StepOptions {
    fn default() -> Self {
        Self {
            max_grad_norm: None,
            max_grad_value: None,
            loss_scale: None,
            skip_non_finite: false,
            grad_scale: 1.0,
            zero_grads: false,
            schedule: Schedule::default(),
            lr_scale: 1.0,
            ema_decay: None,
            seed: 0,
            statistics: false,
        }
    }
}

/// The factor on the loss that keeps small 16-bit gradients from vanishing.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum LossScale {
    /// Always this factor.
    Fixed(f64),
    /// Shrinks after an overflow and grows after a run of good steps.
    Dynamic(DynamicScale),
}

// Derived as untagged, it would not name a misspelt key.
impl<'de> Deserialize<'de> for LossScale {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(LossScaleVisitor)
    }
}

struct LossScaleVisitor;

impl<'de> Visitor<'de> for LossScaleVisitor {
    type Value = LossScale;

    fn expecting(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("a `loss_scale`: a number, or an object of options")
    }

    fn visit_f64<E>(self, scale: f64) -> Result<LossScale, E> {
        Ok(LossScale::Fixed(scale))
    }

    fn visit_i64<E>(self, scale: i64) -> Result<LossScale, E> {
        Ok(LossScale::Fixed(scale as f64))
    }

    fn visit_u64<E>(self, scale: u64) -> Result<LossScale, E> {
        Ok(LossScale::Fixed(scale as f64))
    }

    fn visit_map<A: MapAccess<'de>>(self, options: A) -> Result<LossScale, A::Error> {
        DynamicScale::deserialize(MapAccessDeserializer::new(options)).map(LossScale::Dynamic)
    }
}

/// Dynamic loss scaling, with the options and defaults of PyTorch's `GradScaler`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DynamicScale {
    /// The first scale. Default 65536.
    pub init_scale: f64,
    /// Multiplies the scale after `growth_interval` good steps in a row. Default 2.
    pub growth_factor: f64,
    /// Multiplies the scale after a skipped step. Default 0.5.
    pub backoff_factor: f64,
    /// Default 2000.
    pub growth_interval: u32,
}

impl Default for DynamicScale {
    fn default() -> Self {
        Self { init_scale: 65536.0, growth_factor: 2.0, backoff_factor: 0.5, growth_interval: 2000 }
    }
}

impl StepOptions {
    /// Whether the step reads all gradients before it updates anything.
    pub fn measures(&self) -> bool {
        self.skip_non_finite || self.max_grad_norm.is_some() || self.loss_scale.is_some()
    }

    pub(crate) fn first_loss_scale(&self) -> f64 {
        match self.loss_scale {
            None => 1.0,
            Some(LossScale::Fixed(scale)) => scale,
            Some(LossScale::Dynamic(dynamic)) => dynamic.init_scale,
        }
    }

    pub(crate) fn dynamic_scale(&self) -> Option<DynamicScale> {
        match self.loss_scale {
            Some(LossScale::Dynamic(dynamic)) => Some(dynamic),
            _ => None,
        }
    }

    pub(crate) fn grad_limit(&self) -> f64 {
        self.max_grad_value.unwrap_or(HUGE)
    }

    pub(crate) fn average_share(&self) -> f64 {
        1.0 - self.ema_decay.unwrap_or(1.0)
    }

    pub(crate) fn check(&self) -> Checked {
        check::between("max_grad_norm", self.max_grad_norm.unwrap_or(1.0), 1e-20, 1e30)?;
        check::between("max_grad_value", self.max_grad_value.unwrap_or(1.0), 1e-20, 1e30)?;
        check::between("loss_scale", self.first_loss_scale(), MIN_LOSS_SCALE, MAX_LOSS_SCALE)?;
        if let Some(dynamic) = self.dynamic_scale() {
            check::between("growth_factor", dynamic.growth_factor, 1.0, 1e6)?;
            check::between("backoff_factor", dynamic.backoff_factor, 1e-6, 1.0)?;
            check::that("growth_interval", dynamic.growth_interval > 0, "must be at least 1")?;
        }
        check::between("grad_scale", self.grad_scale, 1e-12, 1e12)?;
        check::factor("lr_scale", self.lr_scale)?;
        check::between("ema_decay", self.ema_decay.unwrap_or(0.0), 0.0, 1.0)?;
        self.schedule.check()
    }

    /// Checks what cannot change once an optimizer exists.
    pub(crate) fn check_change_from(&self, old: &Self) -> Checked {
        // Gradients already made with the old scale would be unscaled wrongly.
        let same_scale = self.first_loss_scale() == old.first_loss_scale()
            && self.dynamic_scale().is_some() == old.dynamic_scale().is_some();
        check::that(
            "loss_scale",
            same_scale,
            "cannot change its kind or its starting value; use `grad_scale` for a factor of your own",
        )
    }
}
