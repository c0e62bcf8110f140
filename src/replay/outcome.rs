//! A case's results, held against its expectations.

use std::collections::BTreeMap;
use std::fmt;

use super::Case;
use super::file::Tolerance;
use crate::{Backend, Optimizer, Report, Result};

/// An expected array, or a number of the report, that came out otherwise.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Mismatch {
    /// The tensor's name; `None` for the report.
    pub tensor: Option<String>,
    /// `weights`, `average`, the name of an array of state, or a field of the report.
    pub array: String,
    /// The element that is furthest past the tolerance.
    pub index: usize,
    /// Its value. NaN for the norm of a skipped step.
    pub got: f64,
    /// What the case expects.
    pub expected: f64,
    /// How many elements are past the tolerance.
    pub count: usize,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tensor, array, index, got, expected, count } = self;
        match tensor {
            Some(tensor) => write!(
                out,
                "{tensor:?} {array}[{index}] is {:?}, expected {expected:?} (the worst of {count})",
                *got as f32
            ),
            None => write!(out, "the report's {array} is {got}, expected {expected}"),
        }
    }
}

/// What running a [`Case`] gave.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[must_use]
#[non_exhaustive]
pub struct Outcome {
    /// The final weights, by tensor name.
    pub params: BTreeMap<String, Vec<f32>>,
    /// The last step's report.
    pub report: Report,
    /// How many values the case expects.
    pub checked: usize,
    /// The expectations that do not hold.
    pub mismatches: Vec<Mismatch>,
}

impl Outcome {
    /// Whether every expectation holds.
    pub fn passed(&self) -> bool {
        self.mismatches.is_empty()
    }

    fn check<T: Copy + Into<f64>>(
        &mut self,
        tensor: Option<&str>,
        array: &str,
        got: &[T],
        expected: &[f64],
        Tolerance { rel, abs }: Tolerance,
    ) {
        self.checked += expected.len();
        let excess = |index: usize| {
            let gap = (got[index].into() - expected[index]).abs();
            if gap.is_nan() { f64::INFINITY } else { gap - (abs + rel * expected[index].abs()) }
        };
        let failing = (0..expected.len()).filter(|&index| excess(index) > 0.0);
        let worst = failing.clone().max_by(|&a, &b| excess(a).total_cmp(&excess(b)));
        self.mismatches.extend(worst.map(|index| Mismatch {
            tensor: tensor.map(str::to_owned),
            array: array.to_owned(),
            index,
            got: got[index].into(),
            expected: expected[index],
            count: failing.count(),
        }));
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.passed(), self.checked) {
            (true, 0) => write!(out, "ran; the case expects nothing"),
            (true, checked) => write!(out, "passed: {checked} of {checked} values as expected"),
            (false, checked) => {
                let wrong: usize = self.mismatches.iter().map(|mismatch| mismatch.count).sum();
                write!(out, "MISMATCH in {wrong} of {checked} values")?;
                self.mismatches.iter().try_for_each(|mismatch| write!(out, "\n  {mismatch}"))
            }
        }
    }
}

impl Case {
    pub(super) async fn judge<B: Backend>(&self, optimizer: &Optimizer<B>) -> Result<Outcome> {
        let (file, tolerance) = (&self.file, self.file.tolerance);
        let report = optimizer.report_async().await?;
        let mut outcome =
            Outcome { params: BTreeMap::new(), report, checked: 0, mismatches: Vec::new() };
        for (id, tensor) in self.description.tensors() {
            let name = &tensor.name;
            let weights = optimizer.read_weights_async(id).await?;
            tensor.check_len("weights", tensor.elements(), weights.len() as u64)?;
            if let Some(expected) = file.expect.get(name) {
                outcome.check(Some(name), "weights", &weights, expected, tolerance);
            }
            if let Some(arrays) = file.expect_state.get(name) {
                let state = optimizer.read_state_async(id).await?;
                for (array, expected) in arrays.iter() {
                    let missing = || tensor.invalid(format!("the optimizer keeps no {array:?}"));
                    let got = state.arrays.get(array).ok_or_else(missing)?;
                    outcome.check(Some(name), array, got, expected, tolerance);
                }
            }
            if let Some(expected) = file.expect_average.get(name) {
                let average = optimizer.read_average_async(id).await?;
                outcome.check(Some(name), "average", &average, expected, tolerance);
            }
            outcome.params.insert(name.clone(), weights);
        }

        let (wanted, exact) = (&file.expect_report, Tolerance { rel: 0.0, abs: 0.0 });
        let numbers = [
            (
                "applied_steps",
                report.applied_steps.into(),
                wanted.applied_steps.map(f64::from),
                exact,
            ),
            (
                "skipped_steps",
                report.skipped_steps.into(),
                wanted.skipped_steps.map(f64::from),
                exact,
            ),
            ("loss_scale", report.loss_scale.into(), wanted.loss_scale, tolerance),
            ("grad_norm", report.grad_norm.unwrap_or(f64::NAN), wanted.grad_norm, tolerance),
        ];
        for (field, got, expected, tolerance) in numbers {
            outcome.check::<f64>(None, field, &[got], expected.as_slice(), tolerance);
        }
        Ok(outcome)
    }
}
