//! Slices that a caller lends for one step.

use crate::error::Result;
use crate::formats::format::Format;
use crate::model::description::Description;
use crate::model::layout::{Array, Coding};
use crate::model::tensor::TensorId;

/// A type that weights or gradients can be lent as: `f32`, [`half::bf16`] or [`half::f16`].
pub trait Element: bytemuck::Pod {
    /// The format it stands for.
    const FORMAT: Format;
}

impl Element for f32 {
    const FORMAT: Format = Format::F32;
}

impl Element for half::bf16 {
    const FORMAT: Format = Format::Bf16;
}

impl Element for half::f16 {
    const FORMAT: Format = Format::F16;
}

/// One tensor's slices for [`step_lent`](crate::CpuOptimizer::step_lent).
#[derive(Debug)]
pub struct Lent<'a> {
    tensor: TensorId,
    /// Weights, then gradients.
    pub(super) arrays: [Option<(Format, &'a mut [u8])>; 2],
    pub(super) mask: Option<&'a [u32]>,
}

impl<'a> Lent<'a> {
    /// Nothing lent yet.
    pub fn new(tensor: TensorId) -> Self {
        Self { tensor, arrays: [None, None], mask: None }
    }

    /// The weights to update.
    #[must_use]
    pub fn weights<E: Element>(mut self, weights: &'a mut [E]) -> Self {
        self.arrays[0] = Some((E::FORMAT, bytemuck::cast_slice_mut(weights)));
        self
    }

    /// The gradients. They are written only to [zero](crate::StepOptions::zero_grads) them.
    #[must_use]
    pub fn grads<E: Element>(mut self, grads: &'a mut [E]) -> Self {
        self.arrays[1] = Some((E::FORMAT, bytemuck::cast_slice_mut(grads)));
        self
    }

    /// One flag per row. Rows whose flag is zero are not touched.
    #[must_use]
    pub fn mask(self, visible: &'a [u32]) -> Self {
        Self { mask: Some(visible), ..self }
    }

    /// Returns the tensor's position.
    pub(super) fn check(&self, description: &Description) -> Result<usize> {
        let position = description.position(self.tensor)?;
        let tensor = &description.tensors[position];
        for (array, lent) in Array::LENDABLE.into_iter().zip(&self.arrays) {
            let Some((format, bytes)) = lent else { continue };
            tensor.check_borrows(array.is_borrowed(tensor.storage), array.label())?;
            if description.coding(position, array) != Coding::Float(*format) {
                let precision = description.group_of(tensor).precision;
                return Err(tensor.invalid(format!(
                    "its {} were lent as {format}, but its group is {precision}",
                    array.label()
                )));
            }
            tensor.check_len(
                array.label(),
                tensor.elements(),
                (bytes.len() / format.size()) as u64,
            )?;
        }
        Ok(position)
    }
}
