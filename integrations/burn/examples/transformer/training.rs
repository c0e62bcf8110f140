//! The training loop, which is the same for both optimizers, and its checkpoints.

use std::path::Path;

use anyhow::{Context, Result};
use burn::optim::GradientsParams;
use burn::prelude::*;

use super::model::Transformer;
use super::optimizer::Optimizer;

pub struct Run {
    pub model: Transformer,
    pub optimizer: Optimizer,
    pub lr: f64,
    pub steps_done: u64,
}

impl Run {
    pub fn new(model: Transformer, optimizer: Optimizer, lr: f64) -> Self {
        Self { model, optimizer, lr, steps_done: 0 }
    }

    /// Trains until `steps` are done in all, and hands each step's number and loss to `watch`.
    pub fn train(
        mut self,
        text: &[u8],
        steps: u64,
        device: &Device,
        mut watch: impl FnMut(u64, f32),
    ) -> Self {
        while self.steps_done < steps {
            let loss = self.model.loss(text, self.steps_done, device);
            let grads = GradientsParams::from_grads(loss.backward(), &self.model);
            self.model = self.optimizer.step(self.lr, self.model, grads);
            self.steps_done += 1;
            watch(self.steps_done, loss.into_scalar());
        }
        self
    }

    pub fn save(&self, directory: &Path) -> Result<()> {
        std::fs::create_dir_all(directory)?;
        self.model.clone().save_file(directory.join("model.bpk"))?;
        match &self.optimizer {
            Optimizer::Burn(optimizer) => optimizer.save(directory.join("optimizer.bpk"))?,
            Optimizer::Fused(optimizer) => {
                optimizer.save(directory.join("optimizer.safetensors"))?
            }
        }
        Ok(std::fs::write(directory.join("steps"), self.steps_done.to_string())?)
    }

    pub fn load(mut self, directory: &Path) -> Result<Self> {
        let steps = directory.join("steps");
        let steps =
            std::fs::read_to_string(&steps).with_context(|| format!("cannot read {steps:?}"))?;
        self.steps_done = steps.parse()?;
        self.model = self.model.try_load_file(directory.join("model.bpk"))?;
        match &mut self.optimizer {
            Optimizer::Burn(optimizer) => {
                *optimizer = optimizer.clone().load(directory.join("optimizer.bpk"))?
            }
            Optimizer::Fused(optimizer) => {
                optimizer.load(directory.join("optimizer.safetensors"))?
            }
        }
        Ok(self)
    }
}
