//! Reading tensors as f32. Each call asks the backend for all its arrays at once.

use super::write::{State, TensorIds};
use crate::error::{Error, Result};
use crate::formats::blocks;
use crate::formats::blocks::Moments;
use crate::formats::weights::drop_stale_masters;
use crate::model::description::{Tensor, TensorId};
use crate::model::layout::{Array, Coding, Span};
use crate::optimizer::blocking::block_on;
use crate::optimizer::engine::Backend;
use crate::optimizer::handle::Optimizer;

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

    /// [`read_state`](Self::read_state) without blocking.
    pub async fn read_state_async<I: TensorIds>(&self, ids: I) -> Result<I::Each<State>> {
        self.read_states(ids.as_ids()).await.map(I::each)
    }

    fn wholes(&self, ids: &[TensorId], array: Array) -> Result<Vec<Span>> {
        let description = self.description();
        ids.iter().map(|&id| description.tensor(id).map(|_| description.whole(id, array))).collect()
    }

    pub(crate) async fn read_floats(&self, spans: &[Span]) -> Result<Vec<Vec<f32>>> {
        let description = self.description();
        let has_master = |id: TensorId, array| {
            let group = description.group_of(&description.tensors[id.0]);
            array == Array::Weights && group.precision.has_master()
        };
        let (mut values, mut wanted) = (Vec::new(), Vec::new());
        for (index, span @ &Span { tensor: id, array, .. }) in spans.iter().enumerate() {
            self.backend.check_access(description, id, array, false)?;
            values
                .push(zeros_for(description.tensor(id)?, span.elements.end - span.elements.start)?);
            let arrays = has_master(id, array).then_some(Array::Master).into_iter().chain([array]);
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
        spans.iter().try_for_each(|span| self.description().check_average(span.tensor))?;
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

    async fn read_states(&self, ids: &[TensorId]) -> Result<Vec<State>> {
        let description = self.description();
        let (mut values, mut wanted) = (Vec::new(), Vec::new());
        for (index, &id) in ids.iter().enumerate() {
            let tensor = description.tensor(id)?;
            let layout = description.layout(tensor);
            let mut arrays: [Vec<f32>; 3] = Default::default();
            for (array, values) in Array::STATE.into_iter().zip(&mut arrays) {
                *values = layout[array].map_or(Ok(Vec::new()), |_| zeros(tensor))?;
            }
            values.push(arrays);
            // Codes wait for their scales, so a tensor comes piece by piece.
            for piece in description.whole(id, Array::First).pieces() {
                let arrays = Array::STATE.into_iter().chain([Array::Scales]);
                let kept = arrays.filter(|&array| layout[array].is_some());
                wanted.extend(kept.map(|array| (index, piece.of(array))));
            }
        }
        // The codes of the first and second moments, and the scales.
        let mut coded: [Vec<u8>; 3] = Default::default();
        let sink = |Arrival { index, span, start, bytes, ends_span }: Arrival| {
            let slot = Array::STATE.iter().position(|&array| array == span.array).unwrap_or(2);
            if let Coding::Float(format) = description.coding(span.tensor, span.array) {
                let values = &mut values[index][slot][start / format.size()..];
                return format.decode(bytes, &mut values[..bytes.len() / format.size()]);
            }
            coded[slot].extend_from_slice(bytes);
            if span.array == Array::Scales && ends_span {
                let [first, second, scales] = std::mem::take(&mut coded);
                let code =
                    description.group_of(&description.tensors[span.tensor.0]).rule.signed_code();
                let decoded =
                    blocks::decode(code, Moments { first: &first, second: &second }, &scales);
                let moments = values[index].iter_mut().zip(decoded);
                for (values, decoded) in moments.filter(|(_, decoded)| !decoded.is_empty()) {
                    values[span.indices()].copy_from_slice(&decoded[..span.len()]);
                }
            }
        };
        self.read_spans(wanted, sink).await?;

        let Some((first, last)) = ids.iter().min().zip(ids.iter().max()) else {
            return Ok(Vec::new());
        };
        let counts = self.backend.read_counts(first.0..last.0 + 1).await?;
        let state = |(id, values): (&TensorId, [Vec<f32>; 3])| {
            let names = description.group_of(&description.tensors[id.0]).rule.state_names();
            let arrays = names.into_iter().zip(values);
            let arrays = arrays.filter_map(|(name, values)| Some((name?.to_owned(), values)));
            State { step: counts[id.0 - first.0], arrays: arrays.collect() }
        };
        Ok(ids.iter().zip(values).map(state).collect())
    }

    /// Hands the spans' bytes to `sink`, in order. The backend never joins two spans in one piece.
    async fn read_spans(
        &self,
        wanted: Vec<(usize, Span)>,
        mut sink: impl FnMut(Arrival),
    ) -> Result<()> {
        let description = self.description();
        let (indices, spans): (Vec<_>, Vec<_>) =
            wanted.into_iter().filter(|(_, span)| !span.elements.is_empty()).unzip();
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
        self.backend.read(description, &spans, sort).await
    }
}
