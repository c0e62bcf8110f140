//! What the reading and writing calls take and give, and the checks on it.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::error::Result;
use crate::formats::format::Format;
use crate::model::description::Description;
use crate::model::layout::{Array, Span};
use crate::model::tensor::{Tensor, TensorId};
use crate::rules::declaration::{MAX_ARRAYS, StateArray};

/// One tensor's optimizer state.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    /// The steps applied to this tensor.
    pub step: u32,
    /// The rule's arrays, by [PyTorch's names](crate::Rule::state_shapes). A running scalar is an array
    /// of one value.
    pub arrays: BTreeMap<String, Vec<f32>>,
}

/// The tensors of a `read_` call: one [`TensorId`], or a slice of them.
///
/// A slice gives a `Vec` with a result for each, and its tensors share round trips to the device.
pub trait TensorIds {
    /// `T` for one tensor, and `Vec<T>` for a slice.
    type Each<T>;
    #[doc(hidden)]
    fn as_ids(&self) -> &[TensorId];
    #[doc(hidden)]
    fn each<T>(results: Vec<T>) -> Self::Each<T>;
}

impl TensorIds for TensorId {
    type Each<T> = T;

    fn as_ids(&self) -> &[TensorId] {
        std::slice::from_ref(self)
    }

    fn each<T>(mut results: Vec<T>) -> T {
        results.remove(0)
    }
}

impl<S: AsRef<[TensorId]> + ?Sized> TensorIds for &S {
    type Each<T> = Vec<T>;

    fn as_ids(&self) -> &[TensorId] {
        (*self).as_ref()
    }

    fn each<T>(results: Vec<T>) -> Vec<T> {
        results
    }
}

/// Checks that there is a value for every element of `span`, from `low` to `high`.
pub(crate) fn check_values(
    tensor: &Tensor,
    span: &Span,
    what: &str,
    values: &[f32],
    low: f32,
    high: f32,
) -> Result<()> {
    tensor.check_len("values", span.elements.end - span.elements.start, values.len() as u64)?;
    let fits = |value: &f32| (*value >= low) & (*value <= high);
    // Without an early exit the common case vectorises.
    if values.iter().fold(true, |all, value| all & fits(value)) {
        return Ok(());
    }
    let index = values.iter().take_while(|value| fits(value)).count();
    Err(tensor.invalid(format!(
        "{what}[{}] is {:?}, but must be from {low:?} to {high:?}",
        span.elements.start + index as u64,
        values[index]
    )))
}

pub(crate) fn check_weights(description: &Description, span: &Span, values: &[f32]) -> Result<()> {
    let tensor = &description.tensors[span.tensor];
    let high = description.group_of(tensor).precision.params.max();
    check_values(tensor, span, "weights", values, -high, high)
}

/// Arrays that the rule lacks are ignored.
pub(crate) fn check_state(
    description: &Description,
    span: &Span,
    values: [&[f32]; MAX_ARRAYS],
) -> Result<()> {
    let tensor = &description.tensors[span.tensor];
    let (rule, layout) = (&description.group_of(tensor).rule, description.layout(tensor));
    for (slot, array) in rule.arrays_of(&tensor.shape).into_iter().enumerate() {
        let Some((array, coding)) = array.zip(layout[Array::State(slot)]) else { continue };
        let high = coding.format().map_or(f32::MAX, Format::max);
        let Range { start, end } = coding.indices(&span.elements);
        let own = Span { elements: start as u64..end as u64, ..span.clone() };
        let low = if array.signed { -high } else { 0.0 };
        check_values(tensor, &own, array.name, values[slot], low, high)?;
    }
    Ok(())
}

pub(crate) fn check_running(tensor: &Tensor, scalar: &StateArray, values: &[f32]) -> Result<()> {
    let span = Span { tensor: 0, array: Array::Weights, elements: 0..1 };
    check_values(
        tensor,
        &span,
        scalar.name,
        values,
        if scalar.signed { f32::MIN } else { 0.0 },
        f32::MAX,
    )
}
