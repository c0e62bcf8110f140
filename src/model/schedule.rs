//! The factor on every learning rate. Twin: `shaders/schedule.wgsl`.

use serde::{Deserialize, Serialize};

use super::segments::{Restarts, ScheduleTable, Segment, Segments};
use crate::check;
use crate::check::Checked;
use crate::error::{Error, Result};

/// Warm-up, then decay. It follows the steps really applied, so a skipped step does not move it.
///
/// For any other course, and for a warm-up that starts from zero, see
/// [`from_segments`](Self::from_segments).
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "WrittenSchedule", try_from = "WrittenSchedule")]
pub struct Schedule {
    /// Step `n` of the warm-up, counted from 1, has the factor `n / warmup_steps`.
    pub warmup_steps: u32,
    /// What follows the warm-up.
    pub decay: Decay,
}

/// How the learning rate goes on after the warm-up. All but `Segments` start from a factor of 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "a box would not be `Copy`")]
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
    /// Along the segments given to [`Schedule::from_segments`] or [`Schedule::with_restarts`].
    #[serde(skip)]
    Segments(Segments),
}

impl Schedule {
    /// Runs through `segments` in order, and then stays at the factor on which the last one ends.
    pub fn from_segments(segments: &[Segment]) -> Result<Self> {
        Self::with_restarts(segments, Restarts::NONE)
    }

    /// Runs through `segments`, and then again through those from `restarts.first_segment` on.
    pub fn with_restarts(segments: &[Segment], restarts: Restarts) -> Result<Self> {
        Ok(Self { warmup_steps: 0, decay: Decay::Segments(Segments::new(segments, restarts)?) })
    }

    /// Starts at 1, and is multiplied by `gamma` whenever the number of steps taken reaches one of
    /// the `milestones`, as PyTorch's `MultiStepLR` is.
    pub fn multi_step(milestones: &[u32], gamma: f64) -> Result<Self> {
        check::factor("gamma", gamma).map_err(|problem| problem.of("schedule"))?;
        let mut milestones = milestones.to_vec();
        milestones.sort_unstable();
        let (mut segments, mut start, mut factor) = (Vec::new(), 0, 1.0);
        for milestone in milestones {
            segments.push(Segment::Constant { steps: milestone - start, factor });
            (start, factor) = (milestone, factor * gamma);
        }
        segments.push(Segment::Constant { steps: 0, factor });
        Self::from_segments(&segments)
    }

    /// The factor for the step that follows `applied_steps` others.
    pub fn factor(&self, applied_steps: u32) -> f64 {
        match applied_steps.checked_sub(self.warmup_steps) {
            None => f64::from(applied_steps + 1) / f64::from(self.warmup_steps),
            Some(done) => self.decay.segments().factor(done),
        }
    }

    /// Whether nothing is left of the warm-up and the decay after `steps` steps. A decay by a
    /// `gamma` that has no end counts as over once it is down to a thousandth.
    pub(crate) fn has_ended(&self, steps: u32) -> bool {
        let done = steps.checked_sub(self.warmup_steps);
        *self != Self::default() && done.is_some_and(|done| self.decay.segments().has_ended(done))
    }

    /// Whether the step that follows `steps` others is part of the first climb.
    pub(crate) fn is_warming_up(&self, steps: u32) -> bool {
        let done = steps.checked_sub(self.warmup_steps);
        done.is_none_or(|done| self.decay.segments().is_warming_up(done))
    }

    /// The same schedule, but with `warmup_steps` as a segment that starts from zero. `None` if
    /// there is no such warm-up, or no room for another segment.
    pub(crate) fn with_warmup_from_zero(&self) -> Option<Self> {
        let warmup = Segment::Linear { steps: self.warmup_steps, from: 0.0, to: 1.0 };
        let segments = self.decay.segments().after(warmup).ok();
        let decay = Decay::Segments(segments.filter(|_| self.warmup_steps > 0)?);
        Some(Self { warmup_steps: 0, decay })
    }

    pub(crate) fn check(&self) -> Checked {
        match self.decay {
            Decay::Constant | Decay::Segments(_) => Ok(()),
            Decay::Linear { steps, end_factor } | Decay::Cosine { steps, end_factor } => {
                check::that("schedule.decay.steps", steps > 0, "must be at least 1")?;
                check::between("schedule.decay.end_factor", end_factor, 0.0, 1.0)
            }
            Decay::Exponential { gamma } => {
                check::between("schedule.decay.gamma", gamma, 1e-12, 1.0)
            }
        }
    }

    /// What the shader reads.
    pub(crate) fn table(&self) -> ScheduleTable {
        self.decay.segments().table(self.warmup_steps)
    }
}

impl Decay {
    /// Every other decay is short for one segment.
    fn segments(&self) -> Segments {
        let segment = match *self {
            Self::Segments(segments) => return segments,
            Self::Constant => Segment::Constant { steps: 0, factor: 1.0 },
            Self::Linear { steps, end_factor: to } => Segment::Linear { steps, from: 1.0, to },
            Self::Cosine { steps, end_factor: to } => Segment::Cosine { steps, from: 1.0, to },
            Self::Exponential { gamma } => {
                Segment::Exponential { steps: u32::MAX, from: 1.0, gamma }
            }
        };
        Segments::unchecked(&[segment], Restarts::NONE)
    }
}

/// A schedule as checkpoints and cases write it, with `segments` in the place of `decay`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a schedule, as an object")]
struct WrittenSchedule {
    warmup_steps: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    decay: Option<Decay>,
    #[serde(skip_serializing_if = "Option::is_none")]
    segments: Option<Vec<Segment>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    restarts: Option<Restarts>,
}

impl From<Schedule> for WrittenSchedule {
    fn from(Schedule { warmup_steps, decay }: Schedule) -> Self {
        let Decay::Segments(segments) = decay else {
            return Self { warmup_steps, decay: Some(decay), ..Self::default() };
        };
        let (segments, restarts) = (Some(segments.list().to_vec()), segments.restarts());
        Self { warmup_steps, decay: None, segments, restarts }
    }
}

impl TryFrom<WrittenSchedule> for Schedule {
    type Error = Error;

    fn try_from(written: WrittenSchedule) -> Result<Self> {
        let WrittenSchedule { warmup_steps, decay, segments, restarts } = written;
        let (has_decay, has_segments) = (decay.is_some(), segments.is_some());
        check::that("decay", !(has_decay && has_segments), "cannot be combined with `segments`")
            .and(check::that("restarts", has_segments || restarts.is_none(), "needs `segments`"))
            .map_err(|problem| problem.of("schedule"))?;
        let decay = match segments {
            Some(list) => {
                Decay::Segments(Segments::new(&list, restarts.unwrap_or(Restarts::NONE))?)
            }
            None => decay.unwrap_or_default(),
        };
        Ok(Self { warmup_steps, decay })
    }
}
