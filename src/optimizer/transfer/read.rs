//! Reading tensors as f32. Each call asks the backend for all its arrays at once.

use super::values::{State, TensorIds};
use crate::error::{Error, Result};
use crate::formats::weights::drop_stale_masters;
use crate::model::coded_state::decode_state;
use crate::model::layout::{Array, Coding, Lot, PerArray, Span};
use crate::model::tensor::{Tensor, TensorId};
use crate::optimizer::blocking::block_on;
use crate::optimizer::engine::Backend;
use crate::optimizer::handle::Optimizer;
use crate::optimizer::run::Swap;
use crate::rules::declaration::MAX_ARRAYS;
use crate::step::statistics::Counters;

pub(crate) fn zeros(tensor: &Tensor) -> Result<Vec<f32>> {
    zeros_for(tensor, tensor.elements())
}

fn zeros_for(tensor: &Tensor, elements: u64) -> Result<Vec<f32>> {
    let values = usize::try_from(elements).ok().and_then(|len| bytemuck::try_zeroed_vec(len).ok());
    values.ok_or_else(|| Error::OutOfMemory { what: format!("a copy of tensor {:?}", tensor.name) })
}

/// Some bytes of a span, as they arrive.
struct Arrival<'a> {
    /// Its tensor's place among those of the call.
    index: usize,
    span: &'a Span,
    /// Where `bytes` start within the array.
    start: usize,
    bytes: &'a [u8],
    ends_span: bool,
}

impl<B: Backend> Optimizer<B> {
    /// The weights, from the master copy where there is one.
    ///
    /// Every `read_` call takes one [`TensorId`] or a slice of them. On a GPU a slice is much
    /// faster than a call for each, because its tensors share round trips.
    pub fn read_weights<I: TensorIds>(&self, ids: I) -> Result<I::Each<Vec<f32>>> {
        block_on(self.read_weights_async(ids))
    }

    /// The gradients as they are stored.
    pub fn read_grads<I: TensorIds>(&self, ids: I) -> Result<I::Each<Vec<f32>>> {
        block_on(self.read_grads_async(ids))
    }

    /// The moving average of the weights. Elements that have none yet give their weight.
    pub fn read_average<I: TensorIds>(&self, ids: I) -> Result<I::Each<Vec<f32>>> {
        block_on(self.read_average_async(ids))
    }

    /// The weights to evaluate with, as [`swap_in_evaluation_weights`](Self::swap_in_evaluation_weights)
    /// gives them before it rounds them.
    pub fn read_evaluation_weights<I: TensorIds>(&self, ids: I) -> Result<I::Each<Vec<f32>>> {
        block_on(self.read_evaluation_weights_async(ids))
    }

    /// The step count and the rule's arrays.
    pub fn read_state<I: TensorIds>(&self, ids: I) -> Result<I::Each<State>> {
        block_on(self.read_state_async(ids))
    }

    /// [`read_weights`](Self::read_weights) without blocking.
    pub async fn read_weights_async<I: TensorIds>(&self, ids: I) -> Result<I::Each<Vec<f32>>> {
        self.read_floats(&self.wholes(ids.as_ids(), Array::Weights)?).await.map(I::each)
    }

    /// [`read_grads`](Self::read_grads) without blocking.
    pub async fn read_grads_async<I: TensorIds>(&self, ids: I) -> Result<I::Each<Vec<f32>>> {
        self.read_floats(&self.wholes(ids.as_ids(), Array::Grads)?).await.map(I::each)
    }

    /// [`read_average`](Self::read_average) without blocking.
    pub async fn read_average_async<I: TensorIds>(&self, ids: I) -> Result<I::Each<Vec<f32>>> {
        self.read_averages(&self.wholes(ids.as_ids(), Array::Weights)?).await.map(I::each)
    }

    /// [`read_evaluation_weights`](Self::read_evaluation_weights) without blocking.
    pub async fn read_evaluation_weights_async<I: TensorIds>(
        &self,
        ids: I,
    ) -> Result<I::Each<Vec<f32>>> {
        self.read_evaluated(&self.wholes(ids.as_ids(), Array::Weights)?).await.map(I::each)
    }

    /// [`read_state`](Self::read_state) without blocking.
    pub async fn read_state_async<I: TensorIds>(&self, ids: I) -> Result<I::Each<State>> {
        self.read_states(ids.as_ids()).await.map(I::each)
    }

    fn wholes(&self, ids: &[TensorId], array: Array) -> Result<Vec<Span>> {
        let description = self.description();
        ids.iter().map(|&id| Ok(description.whole(description.position(id)?, array))).collect()
    }

    pub(crate) async fn read_floats(&self, spans: &[Span]) -> Result<Vec<Vec<f32>>> {
        let description = self.description();
        let has_master = |position: usize, array| {
            let group = description.group_of(&description.tensors[position]);
            array == Array::Weights
                && group.precision.has_master()
                && !self.run.records[position].is_stashed
        };
        let (mut values, mut wanted) = (Vec::new(), Vec::new());
        for (index, span @ &Span { tensor: position, array, .. }) in spans.iter().enumerate() {
            self.backend.check_access(&self.run, position, array, false)?;
            values.push(zeros_for(&description.tensors[position], span.len() as u64)?);
            let arrays =
                has_master(position, array).then_some(Array::Master).into_iter().chain([array]);
            wanted.extend(arrays.map(|array| (index, span.of(array))));
        }
        let sink = |Arrival { index, span, start, bytes, .. }: Arrival| {
            let format = self.format(span.tensor, span.array);
            let first = start / format.size() - span.indices().start;
            let values = &mut values[index][first..][..bytes.len() / format.size()];
            if has_master(span.tensor, span.array) {
                drop_stale_masters(format, bytes, values);
            } else {
                format.decode(bytes, values);
            }
        };
        self.read_spans(wanted, sink).await?;
        Ok(values)
    }

    /// The averages of these spans of weights.
    pub(crate) async fn read_averages(&self, spans: &[Span]) -> Result<Vec<Vec<f32>>> {
        spans.iter().try_for_each(|span| {
            self.description().check_average(&self.description().tensors[span.tensor])
        })?;
        let of_average: Vec<_> = spans.iter().map(|span| span.of(Array::Average)).collect();
        let mut averages = self.read_floats(&of_average).await?;
        let missing = |value: &f32| value.to_bits() == 0;
        let pairs = spans.iter().cloned().zip(&mut averages);
        let (spans, incomplete): (Vec<_>, Vec<_>) =
            pairs.filter(|(_, values)| values.iter().any(missing)).unzip();
        let weights = self.read_floats(&spans).await?;
        for (values, weights) in incomplete.into_iter().zip(weights) {
            let gaps = values.iter_mut().zip(weights).filter(|(value, _)| missing(value));
            gaps.for_each(|(value, weight)| *value = weight);
        }
        Ok(averages)
    }

    /// The evaluation weights of these spans of weights.
    pub(crate) async fn read_evaluated(&self, spans: &[Span]) -> Result<Vec<Vec<f32>>> {
        if self.run.swapped == Swap::Average {
            self.run.check_unswapped("read the evaluation weights")?;
        }
        let mut weights = self.read_floats(spans).await?;
        let pending = spans.iter().zip(&mut weights).filter_map(|(span, weights)| {
            let is_in_place = self.run.records[span.tensor].is_stashed;
            let evaluation = self.run.evaluation(span.tensor).filter(|_| !is_in_place)?;
            Some((span.of(Array::State(evaluation.slot)), (evaluation, weights)))
        });
        let (spans, pending): (Vec<_>, Vec<_>) = pending.unzip();
        let iterates = self.read_floats(&spans).await?;
        for ((span, iterates), (evaluation, weights)) in spans.iter().zip(iterates).zip(pending) {
            let limit = self.format(span.tensor, Array::Weights).max_weight();
            for (weight, stored) in weights.iter_mut().zip(iterates) {
                *weight = evaluation.weight(*weight, stored, limit);
            }
        }
        Ok(weights)
    }

    async fn read_states(&self, ids: &[TensorId]) -> Result<Vec<State>> {
        let description = self.description();
        let positions =
            ids.iter().map(|&id| description.position(id)).collect::<Result<Vec<_>>>()?;
        let (mut values, mut wanted) = (Vec::new(), Vec::new());
        for (index, &position) in positions.iter().enumerate() {
            let tensor = &description.tensors[position];
            let layout = description.layout(tensor).owned(Lot::State, tensor.storage);
            let mut arrays: [Vec<f32>; MAX_ARRAYS] = Default::default();
            for (array, values) in Array::STATE.into_iter().zip(&mut arrays) {
                let len = |coding: Coding| coding.indices(&(0..tensor.elements())).len();
                *values = zeros_for(tensor, layout[array].map_or(0, len) as u64)?;
                if let (Some(Coding::Float(format)), false) =
                    (layout[array], self.run.records[position].has_state)
                {
                    values.fill(
                        format.decoded(&format.encode(&[description.start(tensor, array) as f32]))
                            [0],
                    );
                }
            }
            values.push(arrays);
            // Codes wait for their scales, so a tensor comes piece by piece.
            for piece in description
                .whole(position, Array::Scales)
                .pieces()
                .filter(|_| self.run.records[position].has_state)
            {
                wanted.extend(layout.codings().map(|(array, _)| (index, piece.of(array))));
            }
        }
        let mut coded = PerArray::<Vec<u8>>::default();
        let sink = |Arrival { index, span, start, bytes, ends_span }: Arrival| {
            if let (Array::State(slot), Some(format)) =
                (span.array, description.coding(span.tensor, span.array).format())
            {
                let values = &mut values[index][slot][start / format.size()..];
                return format.decode(bytes, &mut values[..bytes.len() / format.size()]);
            }
            coded[span.array].extend_from_slice(bytes);
            if span.array == Array::Scales && ends_span {
                let (coded, tensor) =
                    (std::mem::take(&mut coded), &description.tensors[span.tensor]);
                let code = description.group_of(tensor).rule.declaration().signed_code();
                let bytes = PerArray::from_fn(|array| &coded[array][..]);
                let moments = values[index].iter_mut().zip(decode_state(
                    &description.layout(tensor),
                    code,
                    &bytes,
                    span.len(),
                ));
                for (values, decoded) in moments.filter(|(_, decoded)| !decoded.is_empty()) {
                    values[span.indices()].copy_from_slice(&decoded);
                }
            }
        };
        self.read_spans(wanted, sink).await?;

        let Some((&first, &last)) = positions.iter().min().zip(positions.iter().max()) else {
            return Ok(Vec::new());
        };
        let counters = self.backend.read_counters(&self.run, first..last + 1).await?;
        let state = |(position, values): (usize, [Vec<f32>; MAX_ARRAYS])| {
            let rule = description.group_of(&description.tensors[position]).rule;
            let has_state = self.run.records[position].has_state;
            let Counters { step, running, .. } = counters[position - first];
            let running = if has_state { running } else { rule.running_starts() };
            let arrays = rule
                .arrays_of(&description.tensors[position].shape)
                .into_iter()
                .zip(values)
                .filter_map(|(array, values)| Some((array?, values)));
            let running =
                rule.declaration().running().iter().copied().zip(running.map(|value| vec![value]));
            State {
                step,
                arrays: arrays
                    .chain(running)
                    .map(|(array, values)| (array.name.to_owned(), values))
                    .collect(),
            }
        };
        Ok(positions.iter().copied().zip(values).map(state).collect())
    }

    /// Hands the spans' bytes to `sink`, in order. The backend never joins two spans in one piece.
    async fn read_spans(
        &self,
        wanted: Vec<(usize, Span)>,
        mut sink: impl FnMut(Arrival),
    ) -> Result<()> {
        let description = self.description();
        let (indices, spans): (Vec<_>, Vec<_>) =
            wanted.into_iter().filter(|(_, span)| !description.byte_range(span).is_empty()).unzip();
        let (mut at, mut done) = (0, 0);
        let sort = |bytes: &[u8]| {
            let (index, span) = (indices[at], &spans[at]);
            let range = description.byte_range(span);
            let start = range.start as usize + done;
            let ends_span = start + bytes.len() == range.end as usize;
            sink(Arrival { index, span, start, bytes, ends_span });
            (at, done) = if ends_span { (at + 1, 0) } else { (at, done + bytes.len()) };
            Ok(())
        };
        self.backend.read(&self.run, &spans, sort).await
    }
}
