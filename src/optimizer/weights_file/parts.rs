//! Reads and writes some of a tensor's weights. Nothing else in this folder touches a backend.

use std::ops::Range;

use super::file::pieces;
use crate::error::Result;
use crate::formats::format::Format;
use crate::model::layout::{Array, Span};
use crate::model::tensor::{Tensor, TensorId};
use crate::optimizer::engine::Backend;
use crate::optimizer::handle::Optimizer;
use crate::optimizer::transfer::values::check_values;

/// A piece of one tensor's weights.
pub(super) struct Part {
    span: Span,
    /// The format that the optimizer keeps them in.
    pub format: Format,
    /// Where the state holds a second set of weights, from which the evaluation weights follow.
    pub iterate: Option<Array>,
}

impl Part {
    pub fn elements(&self) -> Range<u64> {
        self.span.elements.clone()
    }

    /// Checks that `values`, which are this part's, are within the range of `format`.
    pub fn check_fit(
        &self,
        tensor: &Tensor,
        what: &str,
        values: &[f32],
        format: Format,
    ) -> Result<()> {
        check_values(tensor, &self.span, what, values, -format.max(), format.max())
    }
}

fn spans(parts: &[&Part]) -> Vec<Span> {
    parts.iter().map(|part| part.span.clone()).collect()
}

impl<B: Backend> Optimizer<B> {
    /// The format of a tensor's weights.
    pub(super) fn weights_format(&self, tensor: &Tensor) -> Format {
        self.description().group_of(tensor).precision.params
    }

    /// Cuts a tensor's weights into parts, if they can be read or, with `writes`, written.
    pub(super) fn parts(&self, id: TensorId, writes: bool) -> Result<Vec<Part>> {
        let description = self.description();
        let (tensor, position) = (description.tensor(id)?, description.position(id)?);
        self.backend.check_access(&self.run, position, Array::Weights, writes)?;
        let part = |elements| Part {
            span: Span { elements, ..description.whole(position, Array::Weights) },
            format: self.weights_format(tensor),
            iterate: self.run.evaluation(position).map(|evaluation| Array::State(evaluation.slot)),
        };
        Ok(pieces(0..tensor.elements()).map(part).collect())
    }

    /// Hands `sink` the weights' bytes as they are stored, in order.
    pub(super) async fn read_stored(
        &self,
        parts: &[&Part],
        sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.backend.read(&self.run, &spans(parts), sink).await
    }

    /// The evaluation weights with all their digits, or the average.
    pub(super) async fn read_parts(&self, parts: &[&Part], average: bool) -> Result<Vec<Vec<f32>>> {
        let spans = spans(parts);
        if average { self.read_averages(&spans).await } else { self.read_evaluated(&spans).await }
    }

    /// `stored` is `values` in the part's format.
    pub(super) fn write_part(&mut self, part: &Part, values: &[f32], stored: &[u8]) -> Result<()> {
        self.write_master(&part.span, values)?;
        let Self { run, backend } = self;
        backend.write(run, &part.span, stored)?;
        // It starts again from these weights, which makes them the evaluation weights too.
        if let Some(iterate) = part.iterate {
            backend.write(run, &part.span.of(iterate), &vec![0; size_of_val(values)])?;
        }
        Ok(())
    }
}
