//! AdamW, or Muon beside it, with equal options from either library.

use anyhow::Result;
use burn::module::ParamGroup;
use burn::optim::decay::WeightDecayConfig;
use burn::optim::{AdamWConfig, AdjustLrFn, GradientsParams, ModuleOptimizer, MuonConfig};
use burn::prelude::*;
use fusestep_burn::fusestep::{AdamW, AdjustLr, Muon};
use fusestep_burn::{FusedConfig, FusedOptimizer};

pub const LR: f64 = 3e-3;
const EPS: f64 = 1e-8;
const WEIGHT_DECAY: f64 = 0.01;

/// How the transformer's inner matrices are updated. All else is under AdamW.
#[derive(Clone, Copy, PartialEq)]
pub enum Rule {
    AdamW,
    /// Its steps are scaled to the size of AdamW's, so that one rate serves both.
    Muon,
}

pub enum Optimizer {
    Burn(ModuleOptimizer),
    Fused(Box<FusedOptimizer>),
}

impl Optimizer {
    pub fn burn(rule: Rule) -> Self {
        let config =
            AdamWConfig::new().with_epsilon(EPS as f32).with_weight_decay(WEIGHT_DECAY as f32);
        let mut optimizer = config.init();
        if rule == Rule::Muon {
            let muon = MuonConfig::new()
                .with_weight_decay(Some(WeightDecayConfig::new(WEIGHT_DECAY as f32)))
                .with_adjust_lr_fn(AdjustLrFn::MatchRmsAdamW);
            let inner_matrices = ParamGroup::from_predicates(vec!["blocks", "weight"]);
            optimizer = optimizer.with_group(inner_matrices, muon.build(), None);
        }
        Self::Burn(optimizer)
    }

    pub fn fused(rule: Rule, device: &Device) -> Result<Self> {
        let adamw = AdamW { eps: EPS, weight_decay: WEIGHT_DECAY, ..AdamW::default() };
        let mut config = FusedConfig::new(adamw);
        if rule == Rule::Muon {
            let adjust_lr_fn = Some(AdjustLr::MatchRmsAdamw);
            let muon = Muon { weight_decay: WEIGHT_DECAY, adjust_lr_fn, ..Muon::default() };
            config = config.with_muon(muon, 1.0, &["bytes", "positions", "head"]);
        }
        Ok(Self::Fused(Box::new(config.init(device)?)))
    }

    pub fn step<M: Module>(&mut self, lr: f64, model: M, grads: GradientsParams) -> M {
        match self {
            Self::Burn(optimizer) => optimizer.step(lr, model, grads),
            Self::Fused(optimizer) => optimizer.step(lr, model, grads),
        }
    }
}
