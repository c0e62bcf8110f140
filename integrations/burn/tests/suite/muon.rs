//! A module split between Muon and AdamW.

use burn::module::ParamGroup;
use burn::nn::LinearConfig;
use burn::optim::decay::WeightDecayConfig;
use burn::optim::{AdamWConfig, GradientsParams, MuonConfig};
use burn::prelude::*;
use fusestep_burn::FusedConfig;
use fusestep_burn::fusestep::{AdamW, Group, Muon, Precision, Sgd, StateFormat};

use crate::support::*;

fn split(except: &[&str]) -> FusedConfig {
    FusedConfig::new(AdamW::default()).with_muon(Muon::default(), 0.5, except)
}

/// The tall and the wide matrix show that both libraries scale a step by the shape as it is stored.
#[test]
fn a_split_follows_burn_across_a_resume() {
    let start = model(&[[24, 8], [8, 24], [6, 5]]);
    let mut muon = MuonConfig::new().with_weight_decay(Some(WeightDecayConfig::new(0.1))).init();
    let mut adamw = AdamWConfig::new().with_epsilon(1e-8).with_weight_decay(0.01).init();
    let expected = (0..4).fold(start.clone(), |mut model, step| {
        let grads = [(); 2].map(|()| gradients(&model, step));
        let ([inner, outer], last) = (grads, model.split_off(2));
        [muon.step(0.5 * LR, model, inner), adamw.step(LR, last, outer)].concat()
    });

    let mut first = optimizer(split(&["2"]));
    let halfway = train(&mut first, start, 0..2);
    let got = train(&mut loaded(split(&["2"]), &first.to_bytes().unwrap()), halfway.clone(), 2..4);
    assert_close(&weights(&got), &weights(&expected), 1e-5);

    let mut other_split = loaded(split(&["1"]), &first.to_bytes().unwrap());
    let grads = gradients(&halfway, 2);
    let refused = other_split.try_step(LR, halfway, grads).unwrap_err().to_string();
    assert!(refused.contains("\"1\" needs") && refused.contains("muon"), "{refused}");
}

#[test]
fn matrices_of_one_shape_share_their_dispatches() {
    let [few, many] = [2, 12].map(|count| {
        let mut fused = optimizer(split(&[]));
        train(&mut fused, model(&vec![[8, 24]; count]), 0..1);
        fused.dispatches().unwrap()
    });
    assert!(many < 2 * few, "{few} dispatches for 2 matrices, and {many} for 12");
}

#[test]
fn vectors_and_groups_keep_their_rules_and_mistakes_are_named() {
    let step = |config: FusedConfig| {
        let (mut fused, layer) = (optimizer(config), LinearConfig::new(4, 3).init(&device()));
        let loss = layer.forward(Tensor::<2>::ones([2, 4], &device())).sum();
        let grads = GradientsParams::from_grads(loss.backward(), &layer);
        fused.try_step(LR, layer, grads).map_err(|refused| refused.to_string())?;
        let description = fused.core().description();
        Ok::<_, String>(["weight", "bias"].map(|path| {
            let tensor = description.tensor(fused.core().find(path).unwrap()).unwrap();
            let Group { rule, precision } = *description.group(tensor.group).unwrap();
            (rule.name(), rule.lr(), precision.state)
        }))
    };
    let int8 = Precision { state: StateFormat::Int8, ..Precision::default() };
    let narrow = FusedConfig::new(Group::new(AdamW::default()).precision(int8))
        .with_muon(Muon::default(), 4.0, &[])
        .with_lr_scale(ParamGroup::all(), 0.5);
    let expected = [("muon", 2.0 * LR, StateFormat::Bf16), ("adamw", 0.5 * LR, StateFormat::Int8)];
    assert_eq!(step(narrow).unwrap(), expected);
    let grouped = split(&[]).with_group(ParamGroup::from_path("weight"), Sgd::default());
    assert_eq!(step(grouped).unwrap()[0], ("sgd", LR, StateFormat::F32));

    let refused = step(FusedConfig::new(Muon::default())).unwrap_err();
    assert!(refused.contains("bias") && refused.contains("only matrices"), "{refused}");
    let refused = step(split(&["wieght"])).unwrap_err();
    assert!(refused.contains("\"wieght\""), "{refused}");
    let negative = FusedConfig::new(AdamW::default()).with_muon(Muon::default(), -1.0, &[]);
    assert!(negative.init(&device()).is_err());
}
