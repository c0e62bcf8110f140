//! AdamW with equal options, from either library.

use anyhow::Result;
use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use fusestep_burn::fusestep::AdamW;
use fusestep_burn::{FusedConfig, FusedOptimizer};

const LR: f64 = 3e-3;
const EPS: f64 = 1e-8;
const WEIGHT_DECAY: f64 = 0.01;

pub enum Optimizer {
    Burn(ModuleOptimizer),
    Fused(Box<FusedOptimizer>),
}

impl Optimizer {
    pub fn burn() -> Self {
        let config =
            AdamWConfig::new().with_epsilon(EPS as f32).with_weight_decay(WEIGHT_DECAY as f32);
        Self::Burn(config.init())
    }

    pub fn fused(device: &Device) -> Result<Self> {
        let rule = AdamW { eps: EPS, weight_decay: WEIGHT_DECAY, ..AdamW::default() };
        Ok(Self::Fused(Box::new(FusedConfig::new(rule).init(device)?)))
    }

    pub fn step<M: Module>(&mut self, model: M, grads: GradientsParams) -> M {
        match self {
            Self::Burn(optimizer) => optimizer.step(LR, model, grads),
            Self::Fused(optimizer) => optimizer.step(LR, model, grads),
        }
    }
}
