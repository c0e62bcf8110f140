//! What the reference remembers of its run, so that [`compare`](crate::compare) can weigh an
//! error against how far the weights moved and how large the values were.

use super::store::{Store, cast};
use crate::math::number::Float;
use crate::model::description::{Description, Tensor, TensorId};
use crate::model::layout::{Array, PerArray, Span};

/// In a tensor with fewer elements, all values may happen to be near zero after the last step.
const FEW: u64 = 64;

/// One tensor's history.
#[derive(Clone, Default)]
pub(crate) struct History {
    /// The weights as they were last written. Those past its end were zero.
    start: Vec<f32>,
    /// For a tensor of [`FEW`] elements, each array's largest magnitude after any step.
    pub peaks: PerArray<f64>,
    /// The same for a weight's distance from its start.
    pub farthest: f64,
}

impl History {
    pub fn start(&self, element: usize) -> f64 {
        self.start.get(element).map_or(0.0, |&weight| weight.into())
    }

    /// `bytes` are f32 weights.
    pub(super) fn restart(&mut self, span: &Span, bytes: &[u8]) {
        let elements = span.elements.start as usize..span.elements.end as usize;
        self.start.resize(self.start.len().max(elements.end), 0.0);
        bytemuck::cast_slice_mut(&mut self.start[elements]).copy_from_slice(bytes);
    }

    pub(super) fn observe<T: Float>(&mut self, store: &Store<T>, of: &Description, id: TensorId) {
        let tensor = &of.tensors[id.0];
        let layout = of.layout(tensor);
        let tracked = [Array::Weights].into_iter().chain(Array::STATE);
        for array in tracked.filter(|&array| tensor.elements() < FEW && layout[array].is_some()) {
            let values = cast::<T>(store.span(of, &of.whole(id, array)));
            for (element, value) in values.iter().map(|&value| value.into()).enumerate() {
                self.peaks[array] = self.peaks[array].max(f64::abs(value));
                if array == Array::Weights {
                    self.farthest = self.farthest.max((value - self.start(element)).abs());
                }
            }
        }
    }

    pub(super) fn gather(&mut self, tensor: &Tensor, origins: &[u32]) {
        let len = tensor.row_len() as usize;
        let mut start = vec![0.0; origins.len() * len];
        for (row, &origin) in start.chunks_mut(len.max(1)).zip(origins) {
            if let Some(old) = self.start.chunks_exact(len).nth(origin as usize) {
                row.copy_from_slice(old);
            }
        }
        self.start = start;
    }
}
