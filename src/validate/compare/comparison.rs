//! What a comparison finds.

use std::fmt;

/// Where an expected value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Yardstick {
    /// The f64 [`Reference`](crate::Reference).
    Reference,
    /// The CPU path in the same narrow formats, which [`verify`](crate::verify) runs as well.
    Cpu,
}

/// How far one array of one tensor is from the reference.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// The tensor's name.
    pub tensor: String,
    /// `weights`, `average`, `step`, or the name of an array of state.
    pub array: String,
    /// The element that is furthest off.
    pub index: usize,
    /// Its value.
    pub got: f32,
    /// The value that it should have.
    pub expected: f32,
    /// What gave that value.
    pub against: Yardstick,
    /// In f32, the largest difference over the array's largest value. Where narrow formats add
    /// rounding noise, the mean or the largest difference, whichever is nearer its limit, over the
    /// distance that the weights moved or the size of the state. From
    /// [`compare_arrays`](crate::compare_arrays), the element's own difference. Infinite for a NaN.
    pub error: f64,
    /// The largest `error` that passes.
    pub tolerance: f64,
}

impl Difference {
    /// For one number, such as a count.
    pub(crate) fn of(tensor: &str, array: &str, got: f64, expected: f64, tolerance: f64) -> Self {
        let error = if got == expected { 0.0 } else { (got / expected - 1.0).abs() };
        Self {
            tensor: tensor.to_owned(),
            array: array.to_owned(),
            index: 0,
            got: got as f32,
            expected: expected as f32,
            against: Yardstick::Reference,
            error: if error.is_nan() { f64::INFINITY } else { error },
            tolerance,
        }
    }

    /// The share of the tolerance that the error takes up: above 1 is a mismatch.
    pub(crate) fn severity(&self) -> f64 {
        severity(self.error, self.tolerance)
    }
}

pub(super) fn severity(error: f64, tolerance: f64) -> f64 {
    if error == 0.0 { 0.0 } else { error / tolerance }
}

impl fmt::Display for Difference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tensor, array, index, got, expected, against, error, tolerance } = self;
        let source = if *against == Yardstick::Cpu { " as on the CPU path" } else { "" };
        write!(
            out,
            "error {error:.1e} (tolerance {tolerance:.1e}) in {tensor:?} {array}[{index}]: {got:?}, expected {expected:?}{source}"
        )
    }
}

/// The result of [`compare`](crate::compare()).
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
#[must_use]
#[non_exhaustive]
pub struct Comparison {
    /// One for each array of each tensor, the most severe first.
    pub differences: Vec<Difference>,
}

impl Comparison {
    pub(crate) fn new(mut differences: Vec<Difference>) -> Self {
        differences.sort_by(|a, b| b.severity().total_cmp(&a.severity()));
        Self { differences }
    }

    /// The difference that is largest against its tolerance.
    pub fn worst(&self) -> Option<&Difference> {
        self.differences.first()
    }

    /// Whether every difference is within its tolerance.
    pub fn passed(&self) -> bool {
        self.differences.iter().all(|difference| difference.severity() <= 1.0)
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.worst() {
            Some(worst) => {
                write!(out, "{}: worst {worst}", if self.passed() { "passed" } else { "MISMATCH" })
            }
            None => write!(out, "nothing to compare"),
        }
    }
}
