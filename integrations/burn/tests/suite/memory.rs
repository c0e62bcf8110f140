//! Tensors are updated where they are, unless something else could see the change.

use burn::optim::GradientsParams;
use burn::prelude::*;
use fusestep_burn::fusestep::{BufferRange, Sgd, StepOptions};
use fusestep_burn::{FusedConfig, FusedOptimizer};

use crate::support::*;

fn sgd() -> FusedOptimizer {
    optimizer(FusedConfig::new(Sgd::default()))
}

fn after_sgd(weights: &[f32], gradient: &[f32]) -> Vec<f32> {
    weights.iter().zip(gradient).map(|(weight, gradient)| weight - LR as f32 * gradient).collect()
}

fn places(optimizer: &FusedOptimizer) -> Vec<BufferRange> {
    let core = optimizer.core();
    core.description().tensors().flat_map(|(id, _)| core.weight_ranges(id).unwrap()).collect()
}

#[test]
fn weights_stay_in_place_through_backward_passes() {
    let (mut optimizer, mut model) = (sgd(), model(&[[4, 4], [600, 600]]));
    let mut expected = weights(&model);
    let mut first_places = None;
    for _ in 0..4 {
        let loss = (model[0].val().square().sum() + model[1].val().square().sum()) / 2.0;
        let grads = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(LR, model, grads);
        expected = after_sgd(&expected, &expected);
        assert_eq!(*first_places.get_or_insert(places(&optimizer)), places(&optimizer));
    }
    assert_close(&weights(&model), &expected, 1e-6);
}

#[test]
fn a_thousand_parameters_take_a_few_dispatches() {
    let device = device();
    let new = |_| burn::module::Initializer::Zeros.init([4, 4], &device);
    let mut optimizer = adamw(StepOptions::default());
    let model = train(&mut optimizer, (0..1000).map(new).collect(), 0..2);
    assert!(optimizer.dispatches().unwrap() <= 10);
    assert!(weights(&model[990..]).iter().all(|weight| weight.is_normal()));
}

/// The largest tensor goes through the scratch buffer in pieces if its copy lands in the same page.
#[test]
fn a_clone_keeps_its_values() {
    let shape = [2100, 2100];
    // This makes Burn's pages large enough for both.
    drop(values(&Tensor::<1>::zeros([3 * 2100 * 2100], &device()).slice(0..1)));
    let mut optimizer = sgd();
    let model = train(&mut optimizer, model(&[shape]), 0..1);
    let (clone, before) = (model.clone(), weights(&model));
    let model = train(&mut optimizer, model, 1..2);
    assert!(weights(&clone) == before);
    assert_close(&weights(&model), &after_sgd(&before, &values(&gradient(1, 0, shape))), 1e-6);
}

/// Neighbours are copied together, and into the memory that they had two steps ago if that is free.
/// Here some clones live on, in between the others.
#[test]
fn clones_of_many_small_parameters_keep_their_values() {
    let shapes: Vec<_> = (0..60).map(|index| [1 + index % 3, 1 + 7 * index]).collect();
    let (mut optimizer, mut model) = (sgd(), model(&shapes));
    let mut kept = Vec::new();
    for step in 0..6 {
        let (clone, before) = (model.clone(), weights(&model));
        let gradients = (0..).zip(&shapes).map(|(at, &shape)| values(&gradient(step, at, shape)));
        let expected = after_sgd(&before, &gradients.collect::<Vec<_>>().concat());
        model = train(&mut optimizer, model, step..step + 1);
        assert!(weights(&clone) == before);
        assert_close(&weights(&model), &expected, 1e-6);
        let some: Vec<_> = clone.into_iter().step_by(5 + step as usize).collect();
        kept.push((weights(&some), some));
    }
    assert!(kept.iter().all(|(before, some)| weights(some) == *before));
}

#[test]
fn views_reads_and_pending_work_see_the_old_weights() {
    let mut optimizer = sgd();
    let model = train(&mut optimizer, model(&[[8, 8]; 4]), 0..1);
    let before = weights(&model);
    let view = model[0].val().without_autodiff().reshape([64]);
    let read = model[1].to_data();
    let pending = model[2].val().without_autodiff() * 2.0;
    let for_inference = model[3].valid();
    let model = train(&mut optimizer, model, 1..2);
    let seen =
        [values(&view), read.iter().collect(), values(&(pending / 2.0)), values(&for_inference)];
    assert_eq!(seen.concat(), before);
    assert_ne!(weights(&model), before);
}

#[test]
fn transposed_sliced_and_broadcast_tensors_are_updated() {
    let layouts: [fn(u64) -> Tensor<2>; 4] = [
        |seed| tensor(seed, [64, 3]).transpose(),
        |seed| tensor(seed, [3, 200]).slice([0..3, 64..128]),
        |seed| tensor(seed, [5, 64]).slice(1..4),
        |seed| tensor(seed, [1, 64]).expand([3, 64]),
    ];
    for (weights_of, gradient_of) in layouts.into_iter().flat_map(|a| layouts.map(|b| (a, b))) {
        let model = vec![param(weights_of(0))];
        let mut grads = GradientsParams::new();
        grads.register(model[0].id, gradient_of(1));
        let expected = after_sgd(&values(&weights_of(0)), &values(&gradient_of(1)));
        assert_close(&weights(&sgd().step(LR, model, grads)), &expected, 1e-6);
    }
}

#[test]
fn parameters_and_gradients_may_share_memory() {
    let shared = tensor(0, [600, 600]);
    let model = vec![param(shared.clone()), param(shared.clone())];
    let mut grads = GradientsParams::new();
    grads.register(model[0].id, shared.clone());
    grads.register(model[1].id, shared.clone());
    let before = values(&shared);
    let zeroing = StepOptions { zero_grads: true, ..Default::default() };
    let model =
        optimizer(FusedConfig::new(Sgd::default()).with_options(zeroing)).step(LR, model, grads);
    assert_close(&weights(&model), &after_sgd(&before, &before).repeat(2), 1e-6);
    assert!(values(&shared) == before);
}

#[test]
fn gradients_and_steps_may_come_from_other_threads() {
    let (mut optimizer, mut model) = (sgd(), model(&[[9, 9], [2, 2]]));
    let mut expected = weights(&model);
    for _ in 0..3 {
        let clone = model.clone();
        let backward = std::thread::spawn(move || {
            let loss = (clone[0].val().square().sum() + clone[1].val().square().sum()) / 2.0;
            GradientsParams::from_grads(loss.backward(), &clone)
        });
        let grads = backward.join().unwrap();
        model = std::thread::scope(|scope| {
            scope.spawn(|| optimizer.step(LR, model, grads)).join().unwrap()
        });
        expected = after_sgd(&expected, &expected);
    }
    assert_close(&weights(&model), &expected, 1e-6);
}
