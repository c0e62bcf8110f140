//! What a step can tell about each tensor.

use std::collections::HashMap;

use super::status::{Report, Status};
use crate::model::tensor::TensorId;
use crate::rules::declaration::MAX_RUNNING;
use crate::rules::table::Rule;

/// What a backend remembers of a tensor besides its arrays.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counters {
    /// The steps applied to it.
    pub(crate) step: u32,
    pub(crate) running: [f32; MAX_RUNNING],
    /// If the last step updated it and kept statistics: the norms of its gradients as clipped by
    /// norm, of its new weights, and of their changes.
    pub(crate) norms: Option<[f32; 3]>,
}

impl Counters {
    /// For a tensor that has not trained yet.
    pub(crate) fn new(rule: &Rule) -> Self {
        Self { running: rule.running_starts(), ..Self::default() }
    }
}

/// L2 norms of one tensor, over the elements that a step updated. They are summed in f32, so one
/// past about 1e19 comes out infinite.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Norms {
    /// Of the gradients, after unscaling and before clipping.
    pub grad: f64,
    /// Of the weights after the step.
    pub weight: f64,
    /// Of the step's change to the weights, before they are rounded.
    pub update: f64,
}

/// The [`Norms`] of each tensor that the last step updated. It is empty unless that step had
/// [`statistics`](crate::StepOptions::statistics) on and was applied.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Statistics(HashMap<TensorId, Norms>);

impl Statistics {
    pub(crate) fn new(
        status: &Status,
        tensors: impl Iterator<Item = (TensorId, Counters)>,
    ) -> Self {
        let norms = |(id, counters): (_, Counters)| {
            let [grad, weight, update] = counters.norms?.map(f64::from);
            Some((id, Norms { grad: grad / status.clip_factor(), weight, update }))
        };
        Self(tensors.filter(|_| status.has_statistics()).filter_map(norms).collect())
    }

    /// `None` for a tensor that was frozen or had no gradient.
    pub fn get(&self, id: TensorId) -> Option<Norms> {
        self.0.get(&id).copied()
    }

    /// Whether it has no tensor's norms.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The report of a step. One that did not measure has the gradient norm from its statistics, which
/// `counters` must then hold.
pub(crate) fn report(status: &Status, counters: &[Counters]) -> Report {
    let mut report = status.report();
    if status.needs_counters() {
        let norms = counters.iter().filter_map(|counters| counters.norms);
        report.grad_norm =
            Some(norms.fold(0.0, |sum, [grad, ..]| sum + f64::from(grad).powi(2)).sqrt());
    }
    report
}
