//! The factor on every learning rate. Twin: `shaders/schedule.wgsl`.

use serde::{Deserialize, Serialize};

use crate::check;
use crate::check::Checked;

/// Warm-up, then decay. It follows the steps really applied, so a skipped step does not move it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Schedule {
    /// Step `n` of the warm-up, counted from 1, has the factor `n / warmup_steps`.
    pub warmup_steps: u32,
    /// What follows the warm-up, starting from a factor of 1.
    pub decay: Decay,
}

/// How the learning rate falls after the warm-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Decay {
    /// It stays.
    #[default]
    Constant,
    /// Along a straight line.
    Linear {
        /// The steps it takes to reach `end_factor`.
        steps: u32,
        /// Where the factor then stays.
        end_factor: f64,
    },
    /// Along half a cosine wave.
    Cosine {
        /// The steps it takes to reach `end_factor`.
        steps: u32,
        /// Where the factor then stays.
        end_factor: f64,
    },
    /// By the same share in every step.
    Exponential {
        /// What each step multiplies the factor by.
        gamma: f64,
    },
}

impl Schedule {
    /// The factor for the step that follows `applied_steps` others.
    pub fn factor(&self, applied_steps: u32) -> f64 {
        let Some(done) = applied_steps.checked_sub(self.warmup_steps) else {
            return f64::from(applied_steps + 1) / f64::from(self.warmup_steps);
        };
        let left = |steps: u32| f64::from(steps.saturating_sub(done)) / f64::from(steps);
        match self.decay {
            Decay::Constant => 1.0,
            Decay::Linear { steps, end_factor } => end_factor + (1.0 - end_factor) * left(steps),
            Decay::Cosine { steps, end_factor } => {
                let root = (left(steps) * std::f64::consts::FRAC_PI_2).sin();
                end_factor + (1.0 - end_factor) * root * root
            }
            Decay::Exponential { gamma } => gamma.powf(done.into()),
        }
    }

    /// Whether nothing is left of the warm-up and the decay after `steps` steps. An exponential
    /// decay counts as over once it is down to a thousandth.
    pub(crate) fn has_ended(&self, steps: u32) -> bool {
        let Some(done) = steps.checked_sub(self.warmup_steps) else { return false };
        match self.decay {
            Decay::Constant => self.warmup_steps > 0,
            Decay::Linear { steps, .. } | Decay::Cosine { steps, .. } => done >= steps,
            Decay::Exponential { .. } => self.factor(steps) < 1e-3,
        }
    }

    pub(crate) fn check(&self) -> Checked {
        match self.decay {
            Decay::Constant => Ok(()),
            Decay::Linear { steps, end_factor } | Decay::Cosine { steps, end_factor } => {
                check::that("schedule.decay.steps", steps > 0, "must be at least 1")?;
                check::between("schedule.decay.end_factor", end_factor, 0.0, 1.0)
            }
            Decay::Exponential { gamma } => {
                check::between("schedule.decay.gamma", gamma, 1e-12, 1.0)
            }
        }
    }

    /// The shader's `Schedule`.
    pub(crate) fn words(&self) -> [u32; 4] {
        let (decay, steps, value) = match self.decay {
            Decay::Constant => (0, 0, 0.0),
            Decay::Linear { steps, end_factor } => (1, steps, end_factor),
            Decay::Cosine { steps, end_factor } => (2, steps, end_factor),
            Decay::Exponential { gamma } => (3, 0, gamma.ln()),
        };
        [self.warmup_steps, decay, steps, (value as f32).to_bits()]
    }
}
