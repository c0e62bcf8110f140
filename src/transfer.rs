//! Reading and writing a tensor's values as f32, whatever their format.

use std::collections::BTreeMap;

use crate::formats::blocks::{self, Moments};
use crate::formats::int8::BLOCK;
use crate::formats::weights::drop_stale_masters;
use crate::layout::{Array, Coding, Span};
use crate::optimizer::block_on;
use crate::{Backend, Description, Error, Format, Optimizer, Result, Tensor, TensorId};

/// Conversions work on this many elements at a time, which bounds their scratch memory.
const PIECE: u64 = 1 << 22;

/// One tensor's optimizer state.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    /// The steps applied to this tensor.
    pub step: u32,
    /// The rule's arrays, by [PyTorch's names](crate::Rule::state_names).
    pub arrays: BTreeMap<String, Vec<f32>>,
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

    fn indices(&self) -> std::ops::Range<usize> {
        self.elements.start as usize..self.elements.end as usize
    }
}

fn zeros(tensor: &Tensor) -> Result<Vec<f32>> {
    let values =
        usize::try_from(tensor.elements()).ok().and_then(|len| bytemuck::try_zeroed_vec(len).ok());
    values.ok_or_else(|| Error::OutOfMemory { what: format!("a copy of tensor {:?}", tensor.name) })
}

/// Checks that there is a value for every element of `span`, from `low` to `high`.
fn check_values(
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
            blocks::encode(Moments { first: &first, second: &second }, codes, &mut scales);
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

    /// The weights, from the master copy where there is one.
    pub fn read_weights(&self, id: TensorId) -> Result<Vec<f32>> {
        block_on(self.read_weights_async(id))
    }

    /// The gradients as they are stored.
    pub fn read_grads(&self, id: TensorId) -> Result<Vec<f32>> {
        block_on(self.read_grads_async(id))
    }

    /// The moving average of the weights. Elements that have none yet give their weight.
    pub fn read_average(&self, id: TensorId) -> Result<Vec<f32>> {
        block_on(self.read_average_async(id))
    }

    /// The step count and the rule's arrays.
    pub fn read_state(&self, id: TensorId) -> Result<State> {
        block_on(self.read_state_async(id))
    }

    /// [`read_weights`](Self::read_weights) without blocking.
    pub async fn read_weights_async(&self, id: TensorId) -> Result<Vec<f32>> {
        let precision = self.description().group_of(self.description().tensor(id)?).precision;
        if !precision.has_master() {
            return self.read_floats(id, Array::Weights).await;
        }
        self.backend.check_access(self.description(), id, Array::Weights, false)?;
        let mut values = self.read_floats(id, Array::Master).await?;
        for span in self.description().whole(id, Array::Weights).pieces() {
            let stored = self.read_bytes(&span).await?;
            drop_stale_masters(precision.params, &stored, &mut values[span.indices()]);
        }
        Ok(values)
    }

    /// [`read_grads`](Self::read_grads) without blocking.
    pub async fn read_grads_async(&self, id: TensorId) -> Result<Vec<f32>> {
        self.read_floats(id, Array::Grads).await
    }

    /// [`read_average`](Self::read_average) without blocking.
    pub async fn read_average_async(&self, id: TensorId) -> Result<Vec<f32>> {
        self.description().check_average(id)?;
        let mut values = self.read_floats(id, Array::Average).await?;
        if values.iter().any(|value| value.to_bits() == 0) {
            let weights = self.read_weights_async(id).await?;
            let missing = values.iter_mut().zip(weights).filter(|(value, _)| value.to_bits() == 0);
            missing.for_each(|(value, weight)| *value = weight);
        }
        Ok(values)
    }

    /// [`read_state`](Self::read_state) without blocking.
    pub async fn read_state_async(&self, id: TensorId) -> Result<State> {
        let description = self.description();
        let tensor = description.tensor(id)?;
        let layout = description.layout(tensor);
        let mut values: [Vec<f32>; 3] = Default::default();
        for (array, values) in Array::STATE.into_iter().zip(&mut values) {
            match layout[array] {
                Some(Coding::Float(_)) => *values = self.read_floats(id, array).await?,
                Some(_) => *values = zeros(tensor)?,
                None => {}
            }
        }
        for span in description
            .whole(id, Array::Scales)
            .pieces()
            .filter(|_| layout[Array::Scales].is_some())
        {
            let first = self.read_bytes(&span.of(Array::First)).await?;
            let second = match layout[Array::Second] {
                Some(_) => self.read_bytes(&span.of(Array::Second)).await?,
                None => Vec::new(),
            };
            let decoded = blocks::decode(
                Moments { first: &first, second: &second },
                &self.read_bytes(&span).await?,
            );
            for (values, decoded) in
                values.iter_mut().zip(decoded).filter(|(values, _)| !values.is_empty())
            {
                values[span.indices()].copy_from_slice(&decoded[..span.len()]);
            }
        }
        let names = description.group_of(tensor).rule.state_names();
        let arrays = names
            .into_iter()
            .zip(values)
            .filter_map(|(name, values)| Some((name?.to_owned(), values)));
        let step = self.backend.read_counts(id.0..id.0 + 1).await?[0];
        Ok(State { step, arrays: arrays.collect() })
    }

    fn format(&self, id: TensorId, array: Array) -> Format {
        match self.description().coding(id, array) {
            Coding::Float(format) => format,
            coding => unreachable!("{coding:?} is read and written in blocks"),
        }
    }

    async fn read_bytes(&self, span: &Span) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let sink = |piece: &[u8]| {
            bytes.extend_from_slice(piece);
            Ok(())
        };
        self.backend.read(self.description(), std::slice::from_ref(span), sink).await?;
        Ok(bytes)
    }

    async fn read_floats(&self, id: TensorId, array: Array) -> Result<Vec<f32>> {
        let description = self.description();
        let tensor = description.tensor(id)?;
        self.backend.check_access(description, id, array, false)?;
        let format = self.format(id, array);
        let mut values = zeros(tensor)?;
        let mut rest = &mut values[..];
        let sink = |piece: &[u8]| {
            let count = piece.len() / format.size();
            format.decode(
                piece,
                rest.split_off_mut(..count).expect("a read yields the span's bytes"),
            );
            Ok(())
        };
        self.backend.read(description, &[description.whole(id, array)], sink).await?;
        Ok(values)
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
