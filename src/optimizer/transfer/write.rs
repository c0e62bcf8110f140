//! Writing tensors from f32.

use super::values::{State, check_running, check_state, check_values, check_weights};
use crate::error::Result;
use crate::formats::format::Format;
use crate::model::coded_state::encode_state;
use crate::model::layout::{Array, Coding, Lot, Span};
use crate::model::tensor::TensorId;
use crate::optimizer::engine::Backend;
use crate::optimizer::handle::Optimizer;
use crate::rules::declaration::MAX_ARRAYS;
use crate::step::statistics::Counters;

impl<B: Backend> Optimizer<B> {
    /// Sets the weights, rounded to nearest; a master copy keeps all their digits. They must be
    /// finite in their format.
    ///
    /// After loading a checkpoint without its weights, writing the 16-bit weights that the run had
    /// keeps the further digits of the loaded master copy.
    pub fn write_weights(&mut self, id: TensorId, values: &[f32]) -> Result<()> {
        self.run.check_unswapped("write weights")?;
        let (description, position) = (self.description(), self.description().position(id)?);
        let whole = description.whole(position, Array::Weights);
        check_weights(description, &whole, values)?;
        self.write_floats(position, Array::Weights, values)?;
        whole.pieces().try_for_each(|span| self.write_master(&span, &values[span.indices()]))
    }

    /// Sets the master copy, if there is one, of weights that have just been set to `values`.
    pub(crate) fn write_master(&mut self, span: &Span, values: &[f32]) -> Result<()> {
        let (description, record) = (self.description(), &self.run.records[span.tensor]);
        let precision = description.group_of(&description.tensors[span.tensor]).precision;
        // These values may be the loaded master weights, rounded. Any master weight that they are
        // not does no harm, since it counts only while it rounds to its weight.
        let are_restored = || {
            self.run.awaits_weights.contains(&record.id)
                && precision.params.decoded(&precision.params.encode(values)) == values
        };
        if !precision.has_master() || are_restored() {
            return Ok(());
        }
        self.backend.write(&mut self.run, &span.of(Array::Master), bytemuck::cast_slice(values))
    }

    /// Sets the gradients, rounded to nearest. They stay until they are overwritten or
    /// [zeroed](crate::StepOptions::zero_grads).
    pub fn write_grads(&mut self, id: TensorId, values: &[f32]) -> Result<()> {
        let position = self.description().position(id)?;
        let tensor = &self.description().tensors[position];
        tensor.check_len("values", tensor.elements(), values.len() as u64)?;
        self.write_floats(position, Array::Grads, values)
    }

    /// Sets the moving average, from which the next step goes on. It must be finite.
    pub fn write_average(&mut self, id: TensorId, values: &[f32]) -> Result<()> {
        self.run.check_unswapped("write the average")?;
        let (description, position) = (self.description(), self.description().position(id)?);
        let (tensor, whole) =
            (&description.tensors[position], description.whole(position, Array::Average));
        description.check_average(tensor)?;
        check_values(tensor, &whole, "average", values, f32::MIN, f32::MAX)?;
        for span in whole.pieces() {
            // Zero bits would mean that the element has no average yet.
            let marked =
                values[span.indices()].iter().map(|&value| if value == 0.0 { -0.0 } else { value });
            self.backend.write(
                &mut self.run,
                &span,
                bytemuck::cast_slice(&marked.collect::<Vec<f32>>()),
            )?;
        }
        Ok(())
    }

    /// Sets the step count and all of the rule's arrays, rounded to nearest. They are set together
    /// because 8-bit state codes one moment against the other.
    pub fn write_state(&mut self, id: TensorId, state: &State) -> Result<()> {
        let (description, position) = (self.description(), self.description().position(id)?);
        let (tensor, whole) =
            (&description.tensors[position], description.whole(position, Array::State(0)));
        let rule = description.group_of(tensor).rule;
        let shapes = rule.state_shapes(&tensor.shape);
        let mut expected: Vec<_> = shapes.iter().map(|&(name, _)| name).collect();
        expected.sort_unstable();
        if !state.arrays.keys().eq(&expected) {
            let given = state.arrays.keys();
            return Err(
                tensor.invalid(format!("its state has the arrays {expected:?}, but got {given:?}"))
            );
        }
        let values = rule
            .arrays_of(&tensor.shape)
            .map(|array| array.map_or(&[][..], |array| &state.arrays[array.name]));
        check_state(description, &whole, values)?;
        let mut counters = Counters { step: state.step, ..Counters::default() };
        for (value, scalar) in counters.running.iter_mut().zip(rule.declaration().running()) {
            check_running(tensor, scalar, &state.arrays[scalar.name])?;
            *value = state.arrays[scalar.name][0];
        }

        let layout = description.layout(tensor);
        self.backend.provide_state(&mut self.run, [position].into_iter())?;
        self.backend.write_counters(&mut self.run, position, &[counters])?;
        for span in whole.pieces() {
            let part = |slot| match layout[Array::State(slot)] {
                Some(coding) => &values[slot][coding.indices(&span.elements)],
                None => &[],
            };
            self.write_state_span(&span, std::array::from_fn(part))?;
        }
        Ok(())
    }

    /// Sets the state of `span`'s elements. Arrays that the rule lacks are empty.
    pub(crate) fn write_state_span(
        &mut self,
        span: &Span,
        values: [&[f32]; MAX_ARRAYS],
    ) -> Result<()> {
        let (description, tensor) = (self.description(), &self.description().tensors[span.tensor]);
        let code = description.group_of(tensor).rule.declaration().signed_code();
        let bytes = encode_state(&description.layout(tensor), code, values);
        for array in Lot::State.arrays().filter(|&array| !bytes[array].is_empty()) {
            self.backend.write(&mut self.run, &span.of(array), &bytes[array])?;
        }
        Ok(())
    }

    fn write_floats(&mut self, position: usize, array: Array, values: &[f32]) -> Result<()> {
        self.backend.check_access(&self.run, position, array, true)?;
        let format = self.format(position, array);
        for span in self.description().whole(position, array).pieces() {
            self.backend.write(&mut self.run, &span, &format.encode(&values[span.indices()]))?;
        }
        Ok(())
    }

    pub(super) fn format(&self, position: usize, array: Array) -> Format {
        match self.description().coding(position, array) {
            Coding::Float(format) => format,
            coding => unreachable!("{coding:?} is read and written in blocks"),
        }
    }
}
