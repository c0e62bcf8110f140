//! A GPU optimizer beside its reference, for checks that make their own calls.

use anyhow::Result;
use fusestep::{
    AdamW, Description, Gpu, GpuOptimizer, Group, Precision, Reference, Tensor, TensorId,
    compare_async,
};

use crate::judge;

pub struct Pair {
    pub optimizer: GpuOptimizer,
    pub reference: Reference,
    /// A tensor of [`Self::ROWS`] rows. There is a second tensor besides.
    pub matrix: TensorId,
    random: fastrand::Rng,
}

impl Pair {
    pub const ROWS: usize = 37;

    /// AdamW with clipping and an average, on random weights and gradients.
    pub async fn new(gpu: &Gpu, precision: Precision) -> Result<Self> {
        let rule = AdamW { lr: 0.01, ..AdamW::default() };
        let mut description = Description::new(Group::new(rule).precision(precision));
        description.options.max_grad_norm = Some(1.0);
        description.options.ema_decay = Some(0.9);
        let matrix = description.add_tensor(Tensor::new("matrix", [Self::ROWS, 32]));
        description.add_tensor(Tensor::new("vector", [131]));
        let mut pair = Self {
            optimizer: GpuOptimizer::new_async(gpu, description.clone()).await?,
            reference: Reference::new(description)?,
            matrix,
            random: fastrand::Rng::with_seed(1),
        };
        for (id, weights) in pair.draw() {
            pair.optimizer.write_weights(id, &weights)?;
            pair.reference.write_weights(id, &weights)?;
        }
        pair.new_grads()?;
        Ok(pair)
    }

    fn draw(&mut self) -> Vec<(TensorId, Vec<f32>)> {
        let mut values = |len| (0..len).map(|_| self.random.f32() * 2.0 - 1.0).collect();
        let tensors = self.reference.description().tensors();
        tensors.map(|(id, tensor)| (id, values(tensor.elements()))).collect()
    }

    fn new_grads(&mut self) -> Result<()> {
        for (id, grads) in self.draw() {
            self.optimizer.write_grads(id, &grads)?;
            self.reference.write_grads(id, &grads)?;
        }
        Ok(())
    }

    /// Steps both, with new gradients each time.
    pub fn steps(&mut self, count: u32) -> Result<()> {
        for _ in 0..count {
            self.new_grads()?;
            self.optimizer.step()?;
            self.reference.step()?;
        }
        Ok(())
    }

    pub async fn judge(&self) -> Result<String> {
        judge(compare_async(&self.optimizer, &self.reference).await?)
    }
}
