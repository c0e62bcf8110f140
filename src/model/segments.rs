//! Schedules made of segments, which can restart. Twin: `shaders/schedule.wgsl`.

use std::f64::consts::FRAC_PI_2;
use std::fmt;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::check::Checked;
use crate::error::Result;
use crate::{check, limits};

const CAPACITY: usize = limits::MAX_SCHEDULE_SEGMENTS as usize;
/// A decay that has no end counts as over once it is down to this share.
const NEGLIGIBLE: f64 = 1e-3;

/// A stretch of a schedule, which gives a factor on the learning rate for each of its `steps`.
///
/// Its first step has the factor `from`, and the step after its last would have `to`. A segment
/// that rises is the falling one played backward. A segment of no steps is passed over, and one of
/// `u32::MAX` steps never ends.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields mean the same in every variant, as said above")]
pub enum Segment {
    /// Stays at `factor`.
    Constant { steps: u32, factor: f64 },
    /// Follows a straight line.
    Linear { steps: u32, from: f64, to: f64 },
    /// Follows half a cosine wave.
    Cosine { steps: u32, from: f64, to: f64 },
    /// Falls as `1 − √p`, where `p` is the share of its steps that are done.
    Sqrt { steps: u32, from: f64, to: f64 },
    /// Falls as `(1 − p)^power`.
    Polynomial { steps: u32, from: f64, to: f64, power: f64 },
    /// Is multiplied by `gamma` in each step.
    Exponential {
        #[serde(default = "endless")]
        steps: u32,
        from: f64,
        gamma: f64,
    },
    /// Is `from / √(1 + k / timescale)` after `k` steps.
    InverseSqrt {
        #[serde(default = "endless")]
        steps: u32,
        from: f64,
        timescale: u32,
    },
}

fn endless() -> u32 {
    u32::MAX
}

impl Segment {
    fn steps(self) -> u32 {
        self.record(0).steps
    }

    /// The factor after `done` steps, which is a fraction in a cycle that has been stretched.
    fn factor(self, done: f64) -> f64 {
        let steps = f64::from(self.steps());
        let done = done.min(steps);
        let left = if done < steps { (steps - done) / steps } else { 0.0 };
        // `shape` rises from 0 to 1 with the distance from the lower end.
        let between = |from: f64, to: f64, shape: &dyn Fn(f64) -> f64| {
            let distance = if from < to { 1.0 - left } else { left };
            from.min(to) + (from - to).abs() * shape(distance)
        };
        match self {
            Self::Constant { factor, .. } => factor,
            Self::Linear { from, to, .. } => between(from, to, &|x| x),
            Self::Cosine { from, to, .. } => between(from, to, &|x| (x * FRAC_PI_2).sin().powi(2)),
            Self::Sqrt { from, to, .. } => between(from, to, &|x| 1.0 - (1.0 - x).sqrt()),
            Self::Polynomial { from, to, power, .. } => between(from, to, &|x| x.powf(power)),
            Self::Exponential { from, gamma, .. } => from * gamma.powf(done),
            Self::InverseSqrt { from, timescale, .. } => {
                from / (1.0 + done / f64::from(timescale)).sqrt()
            }
        }
    }

    fn check(self) -> Checked {
        let ends = |from, to| check::factor("from", from).and(check::factor("to", to));
        match self {
            Self::Constant { factor, .. } => check::factor("factor", factor),
            Self::Linear { from, to, .. }
            | Self::Cosine { from, to, .. }
            | Self::Sqrt { from, to, .. } => ends(from, to),
            Self::Polynomial { from, to, power, .. } => {
                ends(from, to).and(check::between("power", power, 0.01, 100.0))
            }
            Self::Exponential { from, gamma, .. } => {
                check::factor("from", from).and(check::between("gamma", gamma, 1e-12, 1.0))
            }
            Self::InverseSqrt { from, timescale, .. } => check::factor("from", from)
                .and(check::that("timescale", timescale > 0, "must be at least 1")),
        }
    }

    /// The numbers of the curves are the shader's constants.
    fn record(self, first_step: u32) -> SegmentRecord {
        let (curve, steps, from, to, parameter) = match self {
            Self::Constant { steps, factor } => (0, steps, factor, factor, 0.0),
            Self::Linear { steps, from, to } => (1, steps, from, to, 0.0),
            Self::Cosine { steps, from, to } => (2, steps, from, to, 0.0),
            Self::Sqrt { steps, from, to } => (3, steps, from, to, 0.0),
            Self::Polynomial { steps, from, to, power } => (4, steps, from, to, power),
            Self::Exponential { steps, from, gamma } => (5, steps, from, 0.0, gamma.ln()),
            Self::InverseSqrt { steps, from, timescale } => (6, steps, from, 0.0, timescale.into()),
        };
        let [start, end, parameter] = [from, to, parameter].map(|value| value as f32);
        SegmentRecord { first_step, steps, curve, start, end, parameter, padding: [0; 2] }
    }
}

/// How the last segments of a schedule start again once they are over. Each pass is a cycle.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Restarts {
    /// The index of the segment that starts a cycle. Those before it run only once. Default 0.
    pub first_segment: usize,
    /// The number of cycles, the first included. The default, `u32::MAX`, never stops.
    pub cycles: u32,
    /// Each cycle is this many times as long as the one before: PyTorch's `T_mult`. Default 1.
    pub stretch: u32,
    /// Each cycle's factors are those of the one before, times this. Default 1.
    pub gamma: f64,
}

impl Default for Restarts {
    fn default() -> Self {
        Self { first_segment: 0, cycles: u32::MAX, stretch: 1, gamma: 1.0 }
    }
}

impl Restarts {
    pub(super) const NONE: Self = Self { first_segment: 0, cycles: 1, stretch: 1, gamma: 1.0 };

    fn check(self, segments: &[Segment]) -> Checked {
        let cycle = segments.get(self.first_segment..).unwrap_or_default();
        let problem = format_args!("must be less than the number of segments, {}", segments.len());
        check::that("first_segment", !cycle.is_empty(), problem)?;
        check::that("cycles", self.cycles > 0, "must be at least 1")?;
        check::between("stretch", self.stretch.into(), 1.0, 100.0)?;
        check::between("gamma", self.gamma, 1e-12, 1.0)?;
        let can_restart = total_steps(cycle) > 0 && total_steps(segments) < u32::MAX;
        let problem = "must start a cycle that has at least one step, and that ends";
        check::that("first_segment", can_restart || self.cycles == 1, problem)
    }
}

fn total_steps(segments: &[Segment]) -> u32 {
    segments.iter().map(|segment| segment.steps()).fold(0, u32::saturating_add)
}

/// Segments and their restarts, as [`Schedule::from_segments`](crate::Schedule::from_segments) and
/// [`Schedule::with_restarts`](crate::Schedule::with_restarts) have checked them.
// They are held in place because `StepOptions` is `Copy`.
#[derive(Clone, Copy, PartialEq)]
pub struct Segments {
    slots: [Segment; CAPACITY],
    len: usize,
    restarts: Restarts,
}

impl fmt::Debug for Segments {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_tuple("Segments").field(&self.list()).field(&self.restarts()).finish()
    }
}

/// Where a step lies in a schedule.
struct Place {
    /// Counted from 0.
    cycle: u32,
    index: usize,
    /// The steps since that segment started, divided by how far the cycle is stretched.
    done: f64,
}

impl Segments {
    pub(super) fn new(segments: &[Segment], restarts: Restarts) -> Result<Self> {
        let len = segments.len();
        limits::check(len as u64, limits::MAX_SCHEDULE_SEGMENTS, || {
            format!("a schedule of {len} segments")
        })?;
        check::that("segments", len > 0, "must not be empty")
            .map_err(|problem| problem.of("schedule"))?;
        for (index, segment) in segments.iter().enumerate() {
            let is_followed = index + 1 < len;
            let hides_next = is_followed && total_steps(&segments[..=index]) == u32::MAX;
            let problem = "lasts past the last step that can be counted, so no segment can follow";
            (segment.check().and(check::that("steps", !hides_next, problem)))
                .map_err(|problem| problem.of(format!("segment {index} of the schedule")))?;
        }
        restarts.check(segments).map_err(|problem| problem.of("the schedule's restarts"))?;
        Ok(Self::unchecked(segments, restarts))
    }

    pub(super) fn unchecked(segments: &[Segment], restarts: Restarts) -> Self {
        let mut slots = [Segment::Constant { steps: 0, factor: 0.0 }; CAPACITY];
        slots[..segments.len()].copy_from_slice(segments);
        Self { slots, len: segments.len(), restarts }
    }

    /// The segments, in order.
    pub(crate) fn list(&self) -> &[Segment] {
        &self.slots[..self.len]
    }

    /// How they restart, if they do.
    pub(crate) fn restarts(&self) -> Option<Restarts> {
        (self.restarts != Restarts::NONE).then_some(self.restarts)
    }

    /// The same with `first` before all others. It runs only once.
    pub(super) fn after(&self, first: Segment) -> Result<Self> {
        let shifted =
            |restarts: Restarts| Restarts { first_segment: restarts.first_segment + 1, ..restarts };
        let restarts = self.restarts().map_or(Restarts::NONE, shifted);
        Self::new(&[&[first], self.list()].concat(), restarts)
    }

    /// The steps before the first cycle, and those in it. The second is a divisor, so never zero.
    fn cycle_start_and_steps(&self) -> (u32, u32) {
        let (once, cycle) = self.list().split_at(self.restarts.first_segment);
        (total_steps(once), total_steps(cycle).max(1))
    }

    fn place(&self, position: u32) -> Place {
        let Restarts { cycles, stretch, .. } = self.restarts;
        let (cycle_start, cycle_steps) = self.cycle_start_and_steps();
        let before = position.min(cycle_start);
        let (mut within, mut cycle, mut scale) = (position - before, 0, 1_u32);
        if stretch == 1 {
            cycle = (within / cycle_steps).min(cycles - 1);
            within -= cycle * cycle_steps;
        }
        while cycle + 1 < cycles && within / scale >= cycle_steps {
            within -= scale * cycle_steps;
            (cycle, scale) = (cycle + 1, scale.saturating_mul(stretch));
        }
        let (mut index, mut done) = (0, f64::from(before) + f64::from(within) / f64::from(scale));
        while index + 1 < self.len && done >= self.slots[index].steps().into() {
            done -= f64::from(self.slots[index].steps());
            index += 1;
        }
        Place { cycle, index, done }
    }

    /// The factor for the step that follows `position` others.
    pub(super) fn factor(&self, position: u32) -> f64 {
        let Place { cycle, index, done } = self.place(position);
        self.slots[index].factor(done) * self.restarts.gamma.powf(cycle.into())
    }

    pub(super) fn has_ended(&self, position: u32) -> bool {
        let Place { cycle, index, done } = self.place(position);
        let segment = self.slots[index];
        let has_faded = match segment {
            Segment::Exponential { steps: u32::MAX, gamma, .. } => gamma.powf(done) < NEGLIGIBLE,
            _ => self.restarts.gamma.powf(cycle.into()) < NEGLIGIBLE,
        };
        has_faded || done >= segment.steps().into()
    }

    /// Whether the step is in a first segment that rises.
    pub(super) fn is_warming_up(&self, position: u32) -> bool {
        let first = self.slots[0].record(0);
        position < first.steps && first.start < first.end
    }

    pub(super) fn table(&self, warmup_steps: u32) -> ScheduleTable {
        let (cycle_start, cycle_steps) = self.cycle_start_and_steps();
        let mut segments = [SegmentRecord::zeroed(); CAPACITY];
        for (index, segment) in self.list().iter().enumerate() {
            segments[index] = segment.record(total_steps(&self.slots[..index]));
        }
        ScheduleTable {
            warmup_steps,
            segment_count: self.len as u32,
            cycle_start,
            cycle_steps,
            cycles: self.restarts.cycles,
            stretch: self.restarts.stretch,
            log_gamma: self.restarts.gamma.ln() as f32,
            padding: 0,
            segments,
        }
    }
}

/// The shader's `Segment`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SegmentRecord {
    pub first_step: u32,
    pub steps: u32,
    pub curve: u32,
    pub start: f32,
    pub end: f32,
    pub parameter: f32,
    pub padding: [u32; 2],
}

/// The shader's `Schedule`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ScheduleTable {
    pub warmup_steps: u32,
    pub segment_count: u32,
    pub cycle_start: u32,
    pub cycle_steps: u32,
    pub cycles: u32,
    pub stretch: u32,
    pub log_gamma: f32,
    pub padding: u32,
    pub segments: [SegmentRecord; CAPACITY],
}
