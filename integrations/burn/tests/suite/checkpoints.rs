//! A saved optimizer continues exactly, and only with the module that it fits.

use burn::module::ParamGroup;
use fusestep_burn::FusedConfig;
use fusestep_burn::fusestep::{
    AdamW, Checkpoint, CpuOptimizer, Decay, Description, DynamicScale, Group, Lion, LoadOptions,
    LossScale, Precision, Schedule, Sgd, StateFormat, StepOptions, Tensor, Weights,
};

use crate::errors::assert_refused;
use crate::support::*;

const SHAPES: [[usize; 2]; 2] = [[8, 8], [1, 5]];

#[test]
fn a_resumed_run_equals_an_unbroken_one() {
    let scale = DynamicScale { init_scale: 1.0, growth_interval: 2, ..Default::default() };
    let options = StepOptions {
        loss_scale: Some(LossScale::Dynamic(scale)),
        ema_decay: Some(0.9),
        ..Default::default()
    };
    for state_format in [StateFormat::F32, StateFormat::Int8] {
        let group = Group::new(AdamW::default())
            .precision(Precision { state: state_format, ..Default::default() });
        let config = FusedConfig::new(group).with_options(options);
        let mut unbroken = optimizer(config.clone());
        let halfway = train(&mut unbroken, model(&SHAPES), 0..3);
        let mut resumed = loaded(config, &unbroken.to_bytes().unwrap());
        assert_eq!(resumed.report().unwrap().loss_scale, 2.0);

        let got = train(&mut resumed, under_new_ids(&halfway), 3..6);
        assert_eq!(weights(&got), weights(&train(&mut unbroken, halfway, 3..6)));
        assert!(resumed.to_bytes().unwrap() == unbroken.to_bytes().unwrap());
    }
}

#[test]
fn state_that_does_not_fit_is_refused() {
    let mut saved = adamw(StepOptions::default());
    train(&mut saved, model(&SHAPES), 0..1);
    let bytes = saved.to_bytes().unwrap();
    let config = FusedConfig::new(AdamW::default());

    let reshaped = model(&[[8, 8], [5, 1]]);
    let grads = gradients(&reshaped, 0);
    assert_refused(
        &mut loaded(config.clone(), &bytes),
        LR,
        reshaped,
        grads,
        "\"1\" needs f32 [5, 1]",
    );

    let fitting = model(&SHAPES);
    let grads = gradients(&fitting, 0);
    assert_refused(
        &mut loaded(FusedConfig::new(Lion::default()), &bytes),
        LR,
        fitting,
        grads,
        "lion",
    );

    let nested = vec![model(&SHAPES)];
    let refused = loaded(config, &bytes).try_step(LR, nested, Default::default()).unwrap_err();
    assert!(refused.to_string().contains("checkpoint has neither parameter \"0.0\""), "{refused}");
}

#[test]
fn state_saved_without_master_weights_is_refused_by_a_config_with_them() {
    let halves = || -> Model { vec![param(narrow(tensor(0, [2, 2])))] };
    let mut saved = adamw(StepOptions::default());
    train(&mut saved, halves(), 0..1);
    let master = Precision { master_weights: true, ..Default::default() };
    let config = FusedConfig::new(Group::new(AdamW::default()).precision(master));
    let (mut resumed, model) = (loaded(config, &saved.to_bytes().unwrap()), halves());
    let grads = gradients(&model, 1);
    let refused = resumed.try_step(LR, model, grads).unwrap_err();
    assert!(refused.to_string().contains("and master weights, but"), "{refused}");
}

#[test]
fn a_refused_rule_is_refused_again_beside_a_new_parameter() {
    let mut saved = adamw(StepOptions::default());
    train(&mut saved, model(&SHAPES[..1]), 0..1);
    let mut resumed = loaded(FusedConfig::new(Lion::default()), &saved.to_bytes().unwrap());
    for _ in 0..2 {
        let larger = model(&SHAPES);
        let grads = gradients(&larger, 1);
        assert_refused(&mut resumed, LR, larger, grads, "lion");
        assert_eq!(resumed.core().description().tensors().count(), 1);
    }
}

#[test]
fn saved_weights_are_not_passed_over_without_a_word() {
    let mut description = Description::new(AdamW::default());
    description.add_tensor(Tensor::new("0", SHAPES[0]));
    let mut bytes = Vec::new();
    CpuOptimizer::new(description).unwrap().save_to(&mut bytes, Weights::Owned).unwrap();
    let checkpoint = Checkpoint::from_bytes(bytes).unwrap();

    let mut optimizer = adamw(StepOptions::default());
    let error = optimizer.load_from(&checkpoint).unwrap_err();
    assert!(error.to_string().contains("holds the weights of \"0\""), "{error}");
    let state_only = LoadOptions { weights: Weights::None, ..Default::default() };
    optimizer.load_with(&checkpoint, state_only).unwrap();
    train(&mut optimizer, model(&SHAPES[..1]), 0..1);
    assert_eq!(state(&optimizer, "0").step, 1);
}

#[test]
fn a_changed_schedule_that_is_over_is_refused_or_restarted() {
    let mut saved = adamw(StepOptions::default());
    let model = train(&mut saved, model(&SHAPES), 0..3);
    let checkpoint = Checkpoint::from_bytes(saved.to_bytes().unwrap()).unwrap();
    let schedule = Schedule { warmup_steps: 0, decay: Decay::Cosine { steps: 2, end_factor: 0.0 } };
    let mut resumed = adamw(StepOptions { schedule, ..Default::default() });
    let error = resumed.load_from(&checkpoint).unwrap_err();
    assert!(error.to_string().contains("`restart_schedule`"), "{error}");

    let restart = LoadOptions { restart_schedule: true, ..Default::default() };
    resumed.load_with(&checkpoint, restart).unwrap();
    train(&mut resumed, model, 3..4);
    let report = resumed.report().unwrap();
    assert_eq!(report.applied_steps, 4);
    assert_close(&[report.lr_factor], &[1.0], 1e-6);
}

#[test]
fn a_parameter_that_may_have_been_renamed_does_not_start_afresh() {
    let [kept, moved] = SHAPES;
    let mut description = Description::new(AdamW::default());
    description.add_tensor(Tensor::new("0", kept));
    description.add_tensor(Tensor::new("old", moved));
    let mut bytes = Vec::new();
    CpuOptimizer::new(description).unwrap().save_to(&mut bytes, Weights::None).unwrap();

    let mut resumed = loaded(FusedConfig::new(AdamW::default()), &bytes);
    let renamed = model(&SHAPES);
    let grads = gradients(&renamed, 0);
    assert_refused(&mut resumed, LR, renamed, grads, "may be its \"old\"");
    assert_eq!(resumed.forget(&ParamGroup::from_path("old")).unwrap(), 1);
    train(&mut resumed, model(&SHAPES), 0..1);
    train(&mut loaded(FusedConfig::new(AdamW::default()), &bytes), model(&[kept, [2, 2]]), 0..1);
    assert_eq!(state(&resumed, "1").step, 1);
}

#[test]
fn the_programs_scale_clipping_and_groups_outlast_a_load() {
    let decayed = Sgd { weight_decay: 0.5, ..Default::default() };
    let mut saved = optimizer(FusedConfig::new(decayed));
    let start = train(&mut saved, model(&SHAPES), 0..1);
    let options = StepOptions {
        loss_scale: Some(LossScale::Fixed(1024.0)),
        grad_scale: 0.5,
        max_grad_norm: Some(1e-3),
        ..Default::default()
    };
    let config = FusedConfig::new(decayed)
        .with_group(ParamGroup::from_path("1"), Sgd::default())
        .with_options(options);
    let mut resumed = loaded(config.clone(), &saved.to_bytes().unwrap());
    let expected = train(&mut optimizer(config), start.clone(), 1..2);
    assert_eq!(weights(&train(&mut resumed, start, 1..2)), weights(&expected));
    assert_eq!(resumed.report().unwrap().loss_scale, 1024.0);
}
