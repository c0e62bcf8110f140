//! Tied, frozen, late and unusual parameters.

use burn::module::Param;
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::DType;
use fusestep_burn::FusedConfig;
use fusestep_burn::fusestep::{AdamW, Group, Precision, Sgd, StepOptions};

use crate::support::*;

#[test]
fn tied_parameters_get_the_summed_gradient_and_stay_tied() {
    let tied = param(tensor(0, [3, 3]));
    let expected: Vec<_> =
        values(&tied).iter().map(|weight| weight - 3.0 * 3.0 * LR as f32).collect();
    let (mut optimizer, mut model) =
        (optimizer(FusedConfig::new(Sgd::default())), vec![tied.clone(), tied]);
    for _ in 0..3 {
        let loss = model[0].val().sum() + model[1].val().sum() * 2.0;
        let grads = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(LR, model, grads);
    }
    assert_close(&weights(&model), &expected.repeat(2), 1e-6);
}

#[test]
fn frozen_parameters_stay_as_they_are_and_hold_no_state() {
    let mut model = model(&[[3, 3], [2, 2]]);
    model[1] = model[1].clone().no_grad();
    model.push(model[0].clone().no_grad());
    let before = weights(&model);
    let mut optimizer = adamw(StepOptions::default());
    let model = train(&mut optimizer, model, 0..2);
    assert_ne!(weights(&model[..1]), before[..9]);
    assert_eq!(weights(&model[1..]), before[9..]);
    assert_eq!(
        model.iter().map(|param| param.is_require_grad()).collect::<Vec<_>>(),
        [true, false, false]
    );
    assert_eq!(optimizer.core().description().tensors().len(), 1);
}

#[test]
fn freezing_and_unfreezing_is_like_leaving_out_gradients() {
    let shapes = [[3, 3], [2, 2]];
    let (mut freezing, mut omitting) =
        (adamw(StepOptions::default()), adamw(StepOptions::default()));
    let (mut got, mut expected) = (model(&shapes), model(&shapes));
    for (step, trains) in (0..).zip([[true, false], [true, false], [false, true], [true, true]]) {
        got = got
            .into_iter()
            .zip(trains)
            .map(|(param, trains)| param.set_require_grad(trains))
            .collect();
        got = train(&mut freezing, got, step..step + 1);
        let mut grads = gradients(&expected, step);
        for (param, _) in expected.iter().zip(trains).filter(|(_, trains)| !trains) {
            grads.remove::<2>(param.id);
        }
        expected = omitting.step(LR, expected, grads);
    }
    assert_eq!(weights(&got), weights(&expected));
    assert_eq!(
        [state(&freezing, "0"), state(&freezing, "1")],
        [state(&omitting, "0"), state(&omitting, "1")]
    );
    assert_eq!([state(&freezing, "0").step, state(&freezing, "1").step], [3, 2]);
}

#[test]
fn two_modules_can_take_turns_with_one_optimizer() {
    let mut shared = adamw(StepOptions::default());
    let mut models = [model(&[[3, 3]]), model(&[[4, 4]])];
    for step in 0..3 {
        models = models.map(|model| train(&mut shared, model, step..step + 1));
    }
    for got in &models {
        let mut own = adamw(StepOptions::default());
        assert_eq!(weights(got), weights(&train(&mut own, model(&[got[0].dims()]), 0..3)));
        assert_eq!(state(&shared, &format!("0@{}", got[0].id.val())), state(&own, "0"));
    }
}

#[test]
fn an_empty_parameter_and_an_empty_module_are_fine() {
    let mut optimizer = adamw(StepOptions::default());
    assert!(train(&mut optimizer, Vec::new(), 0..1).is_empty());
    let model = train(&mut optimizer, model(&[[0, 3], [1, 1]]), 0..2);
    assert_eq!((model[0].dims(), state(&optimizer, "1").step), ([0, 3], 2));
}

#[test]
fn gradient_checkpointing_survives_a_step() {
    let device = device().gradient_checkpointing();
    let model = vec![Param::from_tensor(Tensor::ones([2, 2], &device))];
    let model = train(&mut adamw(StepOptions::default()), model, 0..1);
    assert_eq!(
        model[0].gradient_checkpointing_strategy(),
        device.gradient_checkpointing_strategy()
    );
}

/// The tensors are made from bytes and read as bytes, so the device needs no f16 arithmetic.
#[test]
fn f16_parameters_train_beside_f32_ones() {
    let precision = Precision { master_weights: true, ..Default::default() };
    let mut optimizer =
        optimizer(FusedConfig::new(Group::new(AdamW::default()).precision(precision)));
    let mixed = vec![param(narrow(tensor(0, [3, 3]))), param(tensor(1, [3, 3]))];
    let mixed = train(&mut optimizer, mixed, 0..4);
    let expected = train(&mut adamw(StepOptions::default()), model(&[[3, 3]; 2]), 0..4);
    assert_eq!(mixed[0].dtype(), DType::F16);
    assert_close(&values(&mixed[0]), &values(&expected[0]), 1e-3);
    assert_eq!(values(&mixed[1]), values(&expected[1]));
}

#[test]
fn an_f16_master_weight_stops_at_the_largest_f16() {
    let precision = Precision { master_weights: true, ..Default::default() };
    let mut optimizer =
        optimizer(FusedConfig::new(Group::new(Sgd::default()).precision(precision)));
    let full = |value: f32| narrow(tensor(0, [8, 8]).full_like(value));
    let mut model = vec![param(full(65000.0))];
    for (slope, expected) in [(-60000.0, 65504.0), (64.0, 65440.0)] {
        let mut grads = GradientsParams::new();
        grads.register(model[0].id, full(slope));
        model = optimizer.step(1.0, model, grads);
        assert_eq!(weights(&model), [expected; 64]);
    }
}
