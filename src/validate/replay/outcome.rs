//! A case's results, held against its expectations.

use std::collections::BTreeMap;
use std::fmt;

use super::case::Case;
use super::tolerance::largest;
use crate::error::Result;
use crate::model::tensor::TensorId;
use crate::optimizer::engine::Backend;
use crate::optimizer::handle::Optimizer;
use crate::step::status::Report;

/// The state is watched during this many of a case's last entries in `steps`.
const WATCHED_STEPS: usize = 32;

/// What the default tolerance needs to know about the way to the results.
pub(super) struct History {
    /// Each tensor's weights before the first step.
    starts: Vec<Vec<f32>>,
    /// The largest magnitude seen in an array of state. Its last values may have cancelled out.
    peaks: BTreeMap<(TensorId, String), f64>,
}

impl History {
    pub async fn start<B: Backend>(case: &Case, optimizer: &Optimizer<B>) -> Result<Self> {
        let ids: Vec<_> = case.description.tensors().map(|(id, _)| id).collect();
        Ok(Self { starts: optimizer.read_weights_async(&ids).await?, peaks: BTreeMap::new() })
    }

    /// Called after the entry `index` of the case's steps.
    pub async fn observe<B: Backend>(
        &mut self,
        case: &Case,
        index: usize,
        optimizer: &Optimizer<B>,
    ) -> Result<()> {
        let file = &case.file;
        if file.tolerance.abs.is_some() || index + WATCHED_STEPS < file.steps.len() {
            return Ok(());
        }
        let watched = case
            .description
            .tensors()
            .filter(|(_, tensor)| file.expect_state.contains_key(&tensor.name));
        let ids: Vec<_> = watched.map(|(id, _)| id).collect();
        for (&id, state) in ids.iter().zip(optimizer.read_state_async(&ids).await?) {
            for (array, values) in state.arrays {
                let peak = self.peaks.entry((id, array)).or_default();
                *peak = peak.max(largest(values));
            }
        }
        Ok(())
    }
}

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
        allowed: &[f64],
    ) {
        self.checked += expected.len();
        let excess = |index: usize| {
            let gap = (got[index].into() - expected[index]).abs();
            if gap.is_nan() { f64::INFINITY } else { gap - allowed[index] }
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
    pub(super) async fn judge<B: Backend>(
        &self,
        optimizer: &Optimizer<B>,
        history: &History,
    ) -> Result<Outcome> {
        let (file, tolerance) = (&self.file, self.file.tolerance);
        let steps = self.steps();
        let report = optimizer.report_async().await?;
        let mut outcome =
            Outcome { params: BTreeMap::new(), report, checked: 0, mismatches: Vec::new() };
        for ((id, tensor), start) in self.description.tensors().zip(&history.starts) {
            let name = &tensor.name;
            let weights = optimizer.read_weights_async(id).await?;
            tensor.check_len("weights", tensor.elements(), weights.len() as u64)?;
            let of_weights = |expected| tolerance.of_weights(expected, start, steps);
            if let Some(expected) = file.expect.get(name) {
                outcome.check(Some(name), "weights", &weights, expected, &of_weights(expected));
            }
            if let Some(arrays) = file.expect_state.get(name) {
                let state = optimizer.read_state_async(id).await?;
                for (array, expected) in arrays.iter() {
                    let missing = || tensor.invalid(format!("the optimizer keeps no {array:?}"));
                    let got = state.arrays.get(array).ok_or_else(missing)?;
                    let peak = history.peaks.get(&(id, array.clone())).copied().unwrap_or(0.0);
                    let declared = self.description.group_of(tensor).rule.arrays_of(&tensor.shape);
                    let is_square =
                        declared.iter().flatten().any(|known| known.name == array && !known.signed);
                    let allowed = tolerance.of_state(expected, peak, is_square);
                    outcome.check(Some(name), array, got, expected, &allowed);
                }
            }
            if let Some(expected) = file.expect_average.get(name) {
                let average = optimizer.read_average_async(id).await?;
                outcome.check(Some(name), "average", &average, expected, &of_weights(expected));
            }
            outcome.params.insert(name.clone(), weights);
        }

        let wanted = &file.expect_report;
        let counts = [
            ("applied_steps", report.applied_steps, wanted.applied_steps),
            ("skipped_steps", report.skipped_steps, wanted.skipped_steps),
        ];
        for (field, got, expected) in counts {
            outcome.check(None, field, &[got], expected.map(f64::from).as_slice(), &[0.0]);
        }
        let numbers = [
            ("loss_scale", report.loss_scale.into(), wanted.loss_scale),
            ("grad_norm", report.grad_norm.unwrap_or(f64::NAN), wanted.grad_norm),
        ];
        for (field, got, expected) in numbers {
            let allowed = expected.map(|expected| tolerance.of_number(expected));
            outcome.check(None, field, &[got], expected.as_slice(), allowed.as_slice());
        }
        Ok(outcome)
    }
}
