//! The moving average goes on whatever the weights do, and is there right after a load.

use burn::module::Module;
use burn::optim::GradientsParams;
use fusestep_burn::fusestep::{ScheduleFreeAdamW, Sgd, StepOptions};
use fusestep_burn::{Error, FusedConfig, FusedOptimizer};

use crate::support::*;

fn with_decay(decay: f64) -> FusedConfig {
    FusedConfig::new(Sgd::default())
        .with_options(StepOptions { ema_decay: Some(decay), ..Default::default() })
}

fn average(optimizer: &FusedOptimizer, model: &Model) -> Vec<f32> {
    weights(&optimizer.average(model).unwrap())
}

fn blend(old: &[f32], new: &[f32], share: f32) -> Vec<f32> {
    old.iter().zip(new).map(|(old, new)| old + share * (new - old)).collect()
}

#[test]
fn the_average_follows_the_weights() {
    let mut optimizer = optimizer(with_decay(0.75));
    let first = train(&mut optimizer, model(&[[3, 3]]), 0..1);
    let second = train(&mut optimizer, first.clone(), 1..2);
    assert_close(
        &average(&optimizer, &second),
        &blend(&weights(&first), &weights(&second), 0.25),
        1e-6,
    );
}

#[test]
fn it_goes_on_for_frozen_parameters_and_those_without_a_gradient_also_after_a_load() {
    let mut unbroken = optimizer(with_decay(0.5));
    let mut model = train(&mut unbroken, model(&[[3, 3]; 3]), 0..2);
    let before = average(&unbroken, &model);
    model[0] = model[0].clone().no_grad();
    // Frozen weights can still be changed by the program.
    model[1] = model[1].clone().no_grad().map(|weights| weights + 1.0);
    let mut resumed = loaded(with_decay(0.5), &unbroken.to_bytes().unwrap());
    assert_eq!(average(&resumed, &model), before);
    for optimizer in [&mut unbroken, &mut resumed] {
        let after = optimizer.step(LR, model.clone(), GradientsParams::new());
        assert_eq!(weights(&after), weights(&model));
        assert_close(&average(optimizer, &after), &blend(&before, &weights(&model), 0.5), 1e-6);
    }
}

#[test]
fn schedule_free_is_judged_by_the_mean_of_its_iterates_also_after_a_load() {
    let config = FusedConfig::new(ScheduleFreeAdamW::default());
    let (mut optimizer, mut model) = (optimizer(config.clone()), model(&[[3, 5]]));
    let mut mean = vec![0.0; 15];
    for step in 0..4 {
        model = train(&mut optimizer, model, step..step + 1);
        mean = blend(&mean, &state(&optimizer, "0").arrays["z"], 1.0 / (step + 1) as f32);
        assert_close(&weights(&optimizer.for_evaluation(&model).unwrap()), &mean, 1e-5);
    }
    let mut resumed = loaded(config, &optimizer.to_bytes().unwrap());
    assert_close(&weights(&resumed.for_evaluation(&model).unwrap()), &mean, 1e-5);
    let [unbroken, resumed] = [&mut optimizer, &mut resumed]
        .map(|optimizer| weights(&train(optimizer, model.clone(), 4..6)));
    assert_eq!(resumed, unbroken);
}

#[test]
fn a_slow_average_closes_a_small_gap() {
    const STEPS: u32 = 100;
    let mut optimizer = optimizer(with_decay(0.99999));
    let mut model = vec![param(tensor(0, [64, 64]).ones_like())];
    for slope in [0.0, -0.004] {
        let mut grads = GradientsParams::new();
        grads.register(model[0].id, tensor(0, [64, 64]).full_like(slope));
        model = optimizer.step(1.0, model, grads);
    }
    for _ in 1..STEPS {
        model = optimizer.step(1.0, model, GradientsParams::new());
    }
    let moved = average(&optimizer, &model).iter().map(|value| value - 1.0).sum::<f32>() / 4096.0;
    assert_close(&[moved / (0.004 * 1e-5 * STEPS as f32)], &[1.0], 0.02);
}

#[test]
fn it_can_start_late_and_is_never_made_up() {
    let mut optimizer = optimizer(FusedConfig::new(Sgd::default()));
    let model = train(&mut optimizer, model(&[[3, 3]]), 0..2);
    assert!(matches!(optimizer.average(&model), Err(Error::NoAverage)));
    let without_average = loaded(with_decay(0.5), &optimizer.to_bytes().unwrap());
    assert_eq!(average(&without_average, &model), weights(&model));
    assert!(matches!(
        without_average.average(&vec![model.clone()]),
        Err(Error::OtherModule { .. })
    ));

    optimizer.set_options(StepOptions { ema_decay: Some(0.5), ..Default::default() }).unwrap();
    let first = train(&mut optimizer, model, 2..3);
    let second = train(&mut optimizer, first.clone(), 3..4);
    assert_close(
        &average(&optimizer, &second),
        &blend(&weights(&first), &weights(&second), 0.5),
        1e-6,
    );
}
