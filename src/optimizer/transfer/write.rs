//! Writing tensors from f32.

use crate::error::Result;
use crate::formats::blocks;
use crate::formats::blocks::Moments;
use crate::formats::format::Format;
use crate::formats::int8::BLOCK;
use crate::model::description::{Description, Tensor, TensorId};
use crate::model::layout::{Array, Coding, Span};
use crate::optimizer::engine::Backend;
use crate::optimizer::handle::Optimizer;

use std::collections::BTreeMap;

/// Conversions work on this many elements at a time, which bounds their scratch memory.
pub(super) const PIECE: u64 = 1 << 22;

/// One tensor's optimizer state.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    /// The steps applied to this tensor.
    pub step: u32,
    /// The rule's arrays, by [PyTorch's names](crate::Rule::state_names).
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

impl Span {
    pub(crate) fn pieces(&self) -> impl Iterator<Item = Span> + use<> {
        let Self { tensor, array, elements: std::ops::Range { start, end } } = *self;
        (start..end).step_by(PIECE as usize).map(move |start| Span {
            tensor,
            array,
            elements: start..end.min(start + PIECE),
        })
    }

    pub(crate) fn of(&self, array: Array) -> Span {
        Span { array, ..self.clone() }
    }

    pub(crate) fn len(&self) -> usize {
        self.indices().len()
    }

    pub(super) fn indices(&self) -> std::ops::Range<usize> {
        self.elements.start as usize..self.elements.end as usize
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
    let tensor = &description.tensors[span.tensor.0];
    let high = description.group_of(tensor).precision.params.max();
    check_values(tensor, span, "weights", values, -high, high)
}

/// Arrays that the rule lacks are ignored.
pub(crate) fn check_state(
    description: &Description,
    span: &Span,
    values: [&[f32]; 3],
) -> Result<()> {
    let tensor = &description.tensors[span.tensor.0];
    let layout = description.layout(tensor);
    for (slot, name) in description.group_of(tensor).rule.state_names().into_iter().enumerate() {
        let Some(name) = name else { continue };
        let high = match layout[Array::STATE[slot]] {
            Some(Coding::Float(format)) => format.max(),
            _ => f32::MAX,
        };
        // Sums of squares, unlike the other arrays, cannot be negative.
        let low = if slot == 1 || name.ends_with("_sq") { 0.0 } else { -high };
        check_values(tensor, span, name, values[slot], low, high)?;
    }
    Ok(())
}

impl<B: Backend> Optimizer<B> {
    /// Sets the weights, rounded to nearest; a master copy keeps all their digits. They must be
    /// finite in their format.
    pub fn write_weights(&mut self, id: TensorId, values: &[f32]) -> Result<()> {
        let tensor = self.description().tensor(id)?;
        let precision = self.description().group_of(tensor).precision;
        check_weights(self.description(), &self.description().whole(id, Array::Weights), values)?;
        self.write_floats(id, Array::Weights, values)?;
        if precision.has_master() {
            self.write_floats(id, Array::Master, values)?;
        }
        Ok(())
    }

    /// Sets the gradients, rounded to nearest. They stay until they are overwritten or
    /// [zeroed](crate::StepOptions::zero_grads).
    pub fn write_grads(&mut self, id: TensorId, values: &[f32]) -> Result<()> {
        let tensor = self.description().tensor(id)?;
        tensor.check_len("values", tensor.elements(), values.len() as u64)?;
        self.write_floats(id, Array::Grads, values)
    }

    /// Sets the step count and all of the rule's arrays, rounded to nearest. They are set together
    /// because 8-bit state codes one moment against the other.
    pub fn write_state(&mut self, id: TensorId, state: &State) -> Result<()> {
        let description = &self.setup.description;
        let tensor = description.tensor(id)?;
        let names = description.group_of(tensor).rule.state_names();
        let mut expected: Vec<_> = names.into_iter().flatten().collect();
        expected.sort_unstable();
        if !state.arrays.keys().eq(&expected) {
            let given = state.arrays.keys();
            return Err(
                tensor.invalid(format!("its state has the arrays {expected:?}, but got {given:?}"))
            );
        }
        let values = names.map(|name| name.map_or(&[][..], |name| &state.arrays[name]));
        check_state(description, &description.whole(id, Array::First), values)?;

        self.backend.write_counts(id.0, &[state.step])?;
        for span in description.whole(id, Array::First).pieces() {
            let part = |values| <[f32]>::get(values, span.indices()).unwrap_or_default();
            self.write_state_span(&span, values.map(part))?;
        }
        Ok(())
    }

    /// Sets the state of `span`'s elements. Arrays that the rule lacks are empty.
    pub(crate) fn write_state_span(&mut self, span: &Span, values: [&[f32]; 3]) -> Result<()> {
        let Self { setup, backend } = self;
        let description = &setup.description;
        let layout = description.layout(&description.tensors[span.tensor.0]);
        for (array, values) in Array::STATE.into_iter().zip(values) {
            if let Some(Coding::Float(format)) = layout[array] {
                backend.write(description, &span.of(array), &format.encode(values))?;
            }
        }
        if layout[Array::Scales].is_some() {
            let [first, second, _] = values.map(|values| {
                // Adding zero turns -0 into 0, whose bits the codes rely on.
                let mut padded: Vec<_> = values.iter().map(|value| value + 0.0).collect();
                padded.resize(values.len().next_multiple_of(BLOCK), 0.0);
                padded
            });
            let (mut first_codes, mut second_codes) = (vec![0; first.len()], vec![0; second.len()]);
            let mut scales = vec![0; first.len() / BLOCK];
            let codes = Moments { first: &mut first_codes[..], second: &mut second_codes[..] };
            let code = description.group_of(&description.tensors[span.tensor.0]).rule.signed_code();
            blocks::encode(code, Moments { first: &first, second: &second }, codes, &mut scales);
            let coded = [
                (Array::First, &first_codes[..]),
                (Array::Second, &second_codes),
                (Array::Scales, bytemuck::cast_slice(&scales)),
            ];
            for (array, bytes) in coded.into_iter().filter(|(_, bytes)| !bytes.is_empty()) {
                backend.write(description, &span.of(array), bytes)?;
            }
        }
        Ok(())
    }

    fn write_floats(&mut self, id: TensorId, array: Array, values: &[f32]) -> Result<()> {
        let description = &self.setup.description;
        self.backend.check_access(description, id, array, true)?;
        let format = self.format(id, array);
        for span in description.whole(id, array).pieces() {
            self.backend.write(description, &span, &format.encode(&values[span.indices()]))?;
        }
        Ok(())
    }

    pub(super) fn format(&self, id: TensorId, array: Array) -> Format {
        match self.description().coding(id, array) {
            Coding::Float(format) => format,
            coding => unreachable!("{coding:?} is read and written in blocks"),
        }
    }
}

impl Description {
    pub(crate) fn check_average(&self, id: TensorId) -> Result<()> {
        let tensor = self.tensor(id)?;
        match self.options.ema_decay {
            Some(_) => Ok(()),
            None => Err(tensor.invalid("it has no average, because `ema_decay` is not set")),
        }
    }
}
