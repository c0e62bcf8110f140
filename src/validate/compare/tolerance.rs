//! How far rounding may take an array from the reference. `docs/validation.md` gives the reasons.

use super::comparison::{Difference, Yardstick};
use crate::formats::format::{Format, StateFormat};
use crate::model::group::Group;
use crate::model::layout::Array;
use crate::model::precision::Rounding;
use crate::validate::reference::history::History;

/// The least that an error is measured against. It forgives subnormals, which a device may flush.
const MIN_SCALE: f64 = 1e-30;
/// Noise in the state never excuses more of the distance moved, so weights that stood still fail.
const MAX_STATE_NOISE: f64 = 0.5;
/// How many times its typical noise a single element may be off. Among 10¹¹ elements, one is.
const OUTLIER: f64 = 7.0;
/// In a shorter tensor, one close call would outweigh the tolerance for the mean against the CPU.
const LONG: usize = 4096;
/// How far f32 may take the result of Muon's iteration, as a share of its largest element. The
/// iteration magnifies weak directions, and their rounding errors, up to 500 times.
const ITERATION_ERROR: f64 = 5e-4;
/// Below this, f16 values are evenly spaced.
const F16_MIN_NORMAL: f64 = 1.0 / 16384.0;

/// One array of a tensor, with what it should be.
pub(crate) struct Pair<'a> {
    pub tensor: &'a str,
    pub name: &'a str,
    /// [`Array::Weights`] stands for their average too.
    pub array: Array,
    pub got: &'a [f32],
    pub expected: &'a [f32],
    pub history: &'a History,
}

impl Pair<'_> {
    fn expected(&self, index: usize) -> f64 {
        self.expected[index].into()
    }

    fn gap(&self, index: usize) -> f64 {
        let gap = (f64::from(self.got[index]) - self.expected(index)).abs();
        if gap.is_nan() { f64::INFINITY } else { gap }
    }

    /// A weight's rounding errors date from its whole way, so its start counts too.
    fn magnitude(&self, index: usize) -> f64 {
        let start = if self.array == Array::Weights { self.history.start(index) } else { 0.0 };
        self.expected(index).abs().max(start.abs())
    }

    fn mean(&self, value: impl Fn(usize) -> f64) -> f64 {
        (0..self.got.len()).map(value).sum::<f64>() / self.got.len() as f64
    }

    fn largest(&self) -> f64 {
        let magnitudes = (0..self.got.len()).map(|index| self.magnitude(index));
        magnitudes.fold(self.history.peaks[self.array], f64::max)
    }

    fn typical(&self) -> f64 {
        self.mean(|index| self.magnitude(index)).max(self.history.peaks[self.array])
    }

    /// What the steps have made: the distance that weights moved, or the size of state.
    fn progress(&self) -> f64 {
        if self.array != Array::Weights {
            return self.typical();
        }
        let distance = |index| (self.expected(index) - self.history.start(index)).abs();
        self.mean(distance).max(self.history.farthest)
    }

    /// The same for the element that has come furthest.
    fn most_progress(&self) -> f64 {
        if self.array != Array::Weights {
            return self.largest();
        }
        let distance = |index| (self.expected(index) - self.history.start(index)).abs();
        (0..self.got.len()).map(distance).fold(self.history.farthest, f64::max)
    }

    /// The element that is furthest off, after `forgiven` others. A NaN is never forgiven.
    fn worst(&self, forgiven: usize) -> Option<usize> {
        let furthest_first = |a: &usize, b: &usize| self.gap(*b).total_cmp(&self.gap(*a));
        let worst = (0..self.got.len()).min_by(furthest_first)?;
        if forgiven == 0 || self.gap(worst).is_infinite() {
            return Some(worst);
        }
        let mut indices: Vec<_> = (0..self.got.len()).collect();
        Some(*indices.select_nth_unstable_by(forgiven, furthest_first).1)
    }

    fn difference(&self, index: usize, gap: f64, allowed: f64, scale: f64) -> Difference {
        Difference {
            tensor: self.tensor.to_owned(),
            array: self.name.to_owned(),
            index,
            got: self.got[index],
            expected: self.expected[index],
            against: Yardstick::Reference,
            error: if gap.is_finite() { gap / scale } else { gap },
            tolerance: allowed / scale,
        }
    }

    fn mean_difference(&self, allowed: f64) -> Option<Difference> {
        let scale = self.progress().max(allowed).max(MIN_SCALE);
        Some(self.difference(self.worst(0)?, self.mean(|index| self.gap(index)), allowed, scale))
    }

    fn largest_difference(&self, allowed: f64) -> Option<Difference> {
        let (index, scale) = (self.worst(0)?, self.most_progress().max(allowed).max(MIN_SCALE));
        Some(self.difference(index, self.gap(index), allowed, scale))
    }
}

fn worse(a: Option<Difference>, b: Option<Difference>) -> Option<Difference> {
    a.into_iter().chain(b).max_by(|a, b| a.severity().total_cmp(&b.severity()))
}

/// The errors that a group's formats explain after some steps.
pub(crate) struct Allowance {
    steps: f64,
    /// For narrow weights, their noise as a share of their size.
    weights: f64,
    smallest_weight: f64,
    /// The same for narrow state.
    state: f64,
    /// Against the CPU path, as a share of the progress.
    twin: f64,
    /// The same for a single element, as a share of the most progress.
    twin_single: f64,
    weight_unit: f64,
    takes_sign: bool,
    iterates: bool,
}

/// What f32 arithmetic explains, as a share of an array's largest value.
pub(crate) fn f32_tolerance(steps: u32) -> f64 {
    7.0 * f64::from(steps.max(20)).sqrt() * 2f64.powi(-24)
}

impl Allowance {
    pub fn new(group: &Group, steps: u32) -> Self {
        let precision = group.precision;
        let steps = f64::from(steps.max(20));
        let weight_unit = match precision.params {
            _ if precision.has_master() => 0.0,
            Format::F32 => 0.0,
            Format::Bf16 => 2f64.powi(-8),
            Format::F16 => 2f64.powi(-11),
        };
        let state_unit = match precision.state {
            _ if group.rule.arrays().iter().all(Option::is_none) => 0.0,
            StateFormat::F32 => 0.0,
            StateFormat::Bf16 => 2f64.powi(-8),
            StateFormat::Int8 => 2f64.powi(-5),
        };
        // Errors of rounding to nearest may all point one way.
        let growth = if precision.rounding == Rounding::Nearest { steps } else { steps.sqrt() };
        Self {
            steps,
            weights: weight_unit * growth,
            smallest_weight: if precision.params == Format::F16 { F16_MIN_NORMAL } else { 0.0 },
            state: f64::min(state_unit * steps.sqrt(), MAX_STATE_NOISE),
            twin: f64::max(state_unit / 8.0, 2f64.powi(-10)) * (steps / 20.0).sqrt(),
            twin_single: f64::max(12.0 * state_unit, 2f64.powi(-10)) * (steps / 20.0).sqrt(),
            weight_unit,
            takes_sign: group.rule.declaration().takes_sign,
            iterates: group.rule.needs_matrices(),
        }
    }

    /// Whether narrow formats add rounding noise.
    pub fn is_noisy(&self) -> bool {
        self.weights + self.state > 0.0
    }

    /// `None` for an empty array.
    pub fn against_reference(&self, pair: &Pair) -> Option<Difference> {
        let (len, is_weights) = (pair.got.len(), pair.array == Array::Weights);
        let largest = pair.largest().max(MIN_SCALE);
        let mut arithmetic = f32_tolerance(self.steps as u32) * largest;
        if self.iterates && is_weights {
            arithmetic += ITERATION_ERROR * pair.most_progress();
        }
        if self.is_noisy() {
            let floor = if is_weights { self.smallest_weight } else { 0.0 };
            let noise = self.weights * pair.typical().max(floor) + self.state * pair.progress();
            // The mean over few elements strays further.
            let mean = pair.mean_difference(arithmetic + noise * (1.0 + 4.0 / (len as f64).sqrt()));
            let noise = self.weights * largest.max(floor) + self.state * pair.most_progress();
            let single = pair.largest_difference(arithmetic + OUTLIER * noise);
            // Noise in the state flips signs, and each flip costs a weight two whole steps.
            let flips = self.takes_sign && is_weights && self.state > 0.0;
            return worse(mean, single.filter(|_| !flips));
        }
        // Where the sign of almost zero is taken, either one is right.
        let ties = (len as f64 * self.steps * 2f64.powi(-16)).ceil() as usize;
        let index =
            pair.worst(if self.takes_sign && is_weights { ties.min(len / 64) } else { 0 })?;
        Some(pair.difference(index, pair.gap(index), arithmetic, largest))
    }

    /// The CPU path draws the same noise, so it rounds alike but for rare close calls.
    pub fn against_cpu(&self, pair: &Pair) -> Option<Difference> {
        let mean =
            pair.mean_difference(self.twin * pair.progress()).filter(|_| pair.got.len() >= LONG);
        let flips = self.takes_sign && pair.array == Array::Weights;
        let share = if flips { 0.5 } else { self.twin_single };
        // A close call moves a value by a unit in its last place, and a run may have a few.
        let single = pair.largest_difference(
            share * pair.most_progress() + 8.0 * self.weight_unit * pair.largest(),
        );
        let difference = worse(mean, single)?;
        Some(Difference { against: Yardstick::Cpu, ..difference })
    }
}
