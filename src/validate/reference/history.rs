//! What the reference remembers of its run, so that [`compare`](crate::compare) can weigh an
//! error against how far the weights moved and how large the values were.

use crate::model::layout::{Array, PerArray, Span};
use crate::model::tensor::Tensor;

/// In a tensor with fewer elements, all values may happen to be near zero after the last step.
const FEW: usize = 64;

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

    pub(super) fn restart(&mut self, span: &Span, weights: &[f32]) {
        self.start.resize(self.start.len().max(span.indices().end), 0.0);
        self.start[span.indices()].copy_from_slice(weights);
    }

    pub(super) fn observe(&mut self, arrays: &PerArray<Vec<f64>>) {
        for array in [Array::Weights]
            .into_iter()
            .chain(Array::STATE)
            .filter(|&array| arrays[array].len() < FEW)
        {
            for (element, value) in arrays[array].iter().enumerate() {
                self.peaks[array] = self.peaks[array].max(value.abs());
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
