//! How far a result may be from what a case expects.
//!
//! No fixed `abs` suits every array: 1e-6 is more than a whole second moment, and more than a
//! weight moves at a small rate. So the default follows the sizes of the values.

use serde::Deserialize;

/// The default `rel`.
const RELATIVE: f64 = 1e-5;
/// What rounding may leave in an element where large values cancel, as a share of those values.
const CANCELLED: f64 = 1e-6;
/// The error allowed in the updates, as a share of the distance that the weights have moved.
const OF_DISTANCE: f64 = 1e-4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Tolerance {
    pub rel: Option<f64>,
    pub abs: Option<f64>,
}

pub(super) fn largest<T: Into<f64>>(values: impl IntoIterator<Item = T>) -> f64 {
    values.into_iter().fold(0.0, |largest, value| largest.max(value.into().abs()))
}

impl Tolerance {
    fn allowed(self, expected: f64, default_abs: f64) -> f64 {
        // A GPU may flush smaller values to zero.
        let abs = self.abs.unwrap_or(default_abs.max(f32::MIN_POSITIVE.into()));
        abs + self.rel.unwrap_or(RELATIVE) * expected.abs()
    }

    /// For a number of the report.
    pub fn of_number(self, expected: f64) -> f64 {
        self.allowed(expected, 0.0)
    }

    /// For each of the weights, or of their averages, after `steps` steps from `start`.
    pub fn of_weights(self, expected: &[f64], start: &[f32], steps: u64) -> Vec<f64> {
        let pairs = expected.iter().zip(start).map(|(&end, &start)| (end, f64::from(start)));
        let size = largest(pairs.clone().flat_map(<[f64; 2]>::from));
        let distance = largest(pairs.clone().map(|(end, start)| end - start));
        let allowed = |(end, start): (f64, f64)| {
            let by_size = self.allowed(end, CANCELLED * size);
            let rounding = (steps + 1) as f64 * f64::from(f32::EPSILON) * largest([end, start]);
            match self == Self::default() {
                true => by_size.min(OF_DISTANCE * distance + rounding),
                false => by_size,
            }
        };
        pairs.map(allowed).collect()
    }

    /// For each element of an array of state, which held a magnitude of `peak` in an earlier step.
    pub fn of_state(self, expected: &[f64], peak: f64, holds_squares: bool) -> Vec<f64> {
        let size = largest(expected.iter().copied()).max(peak);
        // Squares span twice as many orders of magnitude, and it is their roots that cancel.
        let reach = |value: f64| match holds_squares {
            true => (value.abs() * size).sqrt() + CANCELLED * size,
            false => size,
        };
        expected.iter().map(|&value| self.allowed(value, CANCELLED * reach(value))).collect()
    }
}
