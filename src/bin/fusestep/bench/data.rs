//! The seeded weights, gradients and masks of a case.

use anyhow::Result;
use fusestep::{Backend, Description, Optimizer, TensorId};
use rayon::prelude::*;

use super::case::Case;
use super::workload::{Mask, zeros};

/// Tensors start at random places this near the start of the pool.
const SLACK: usize = 1 << 16;

/// Tensors take overlapping parts of one pool of numbers, which is quick to make.
pub struct Data {
    pool: Vec<f32>,
    mask: Option<Mask>,
}

/// What one tensor is given.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub id: TensorId,
    pub values: &'a [f32],
    pub visible: Option<&'a [u32]>,
}

impl Data {
    /// Writes the gradients and the masks. No gradient is under half the size of the largest, so
    /// that a step which misses an element cannot pass for a small one.
    pub fn write_grads<B: Backend>(optimizer: &mut Optimizer<B>, case: &Case) -> Result<Self> {
        let pool = zeros(case.workload.largest() as usize + SLACK)?;
        let mut data = Self { pool, mask: case.workload.mask()? };
        let scale = case.mode.safe_loss_scale().unwrap_or(1.0) as f32;
        data.refill(|draw| scale * (draw + draw.signum()) / 2.0);
        for Input { id, values, visible } in data.inputs(optimizer.description()) {
            optimizer.write_grads(id, values)?;
            optimizer.write_mask(id, visible)?;
        }
        Ok(data)
    }

    /// Writes weights from -1 to 1, which completes the optimizer. Only the mask is kept.
    pub fn write_weights<B: Backend>(
        mut self,
        optimizer: &mut Optimizer<B>,
    ) -> Result<Option<Mask>> {
        self.refill(|draw| draw);
        for Input { id, values, .. } in self.inputs(optimizer.description()) {
            optimizer.write_weights(id, values)?;
        }
        optimizer.wait()?;
        Ok(self.mask)
    }

    /// `value` takes draws from -1 to 1.
    fn refill(&mut self, value: impl Fn(f32) -> f32 + Sync) {
        self.pool.par_chunks_mut(SLACK).enumerate().for_each(|(index, part)| {
            let mut random = fastrand::Rng::with_seed(index as u64);
            part.fill_with(|| value(random.i32(..) as f32 / i32::MAX as f32));
        });
    }

    /// Each tensor's part of the pool and of the mask.
    pub fn inputs(&self, description: &Description) -> Vec<Input<'_>> {
        let mut random = fastrand::Rng::with_seed(1);
        let mut flags = self.mask.as_ref().map(|mask| &mask.flags[..]);
        let inputs = description.tensors().map(|(id, tensor)| Input {
            id,
            values: &self.pool[random.usize(..SLACK)..][..tensor.elements() as usize],
            visible: flags.as_mut().and_then(|flags| flags.split_off(..tensor.rows() as usize)),
        });
        inputs.collect()
    }
}
