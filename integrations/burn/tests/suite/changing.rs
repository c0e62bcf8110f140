//! Parameters appear, disappear, move and change, and the others go on undisturbed.

use burn::module::{Lora, ParamGroup};
use burn::nn::{Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use fusestep_burn::fusestep::{AdamW, Decay, Group, Precision, Schedule, StepOptions};
use fusestep_burn::{FusedConfig, FusedOptimizer};

use crate::errors::assert_refused;
use crate::support::*;

fn averaged_and_scheduled() -> FusedConfig {
    let schedule = Schedule { warmup_steps: 2, decay: Decay::Cosine { steps: 8, end_factor: 0.1 } };
    let master = Precision { master_weights: true, ..Default::default() };
    FusedConfig::new(Group::new(AdamW::default()).precision(master)).with_options(StepOptions {
        ema_decay: Some(0.5),
        schedule,
        ..Default::default()
    })
}

fn names(optimizer: &FusedOptimizer) -> Vec<String> {
    optimizer.core().description().tensors().map(|(_, tensor)| tensor.name.clone()).collect()
}

#[test]
fn a_late_parameter_joins_a_run_with_an_average_a_schedule_and_master_weights() {
    let start = || -> Model { vec![param(narrow(tensor(0, [8, 8])))] };
    let [mut growing, mut alone] = [(); 2].map(|()| optimizer(averaged_and_scheduled()));
    let mut model = train(&mut growing, start(), 0..3);
    model.push(param(tensor(1, [2, 2])));
    let model = train(&mut growing, model, 3..6);
    let expected = train(&mut alone, start(), 0..6);

    assert_eq!(weights(&model[..1]), weights(&expected));
    assert_eq!(state(&growing, "0"), state(&alone, "0"));
    assert_eq!(
        weights(&growing.average(&model).unwrap()[..1]),
        weights(&alone.average(&expected).unwrap())
    );
    assert_eq!(growing.report().unwrap(), alone.report().unwrap());
    assert_eq!(state(&growing, "1").step, 3);
}

#[test]
fn burns_own_lora_can_be_applied_and_the_base_thawed_later() {
    let step = |optimizer: &mut FusedOptimizer, layer: Linear| {
        let loss = layer.weight.val().square().sum();
        let grads = GradientsParams::from_grads(loss.backward(), &layer);
        optimizer.step(LR, layer, grads)
    };
    let mut optimizer = optimizer(averaged_and_scheduled());
    let layer = step(&mut optimizer, LinearConfig::new(4, 4).with_bias(false).init(&device()));
    let base = values(&layer.weight.base());
    let layer = step(&mut optimizer, layer.apply_lora(Lora::new(2, 4.0)));
    assert_eq!(values(&layer.weight.base()), base);
    assert_ne!(values(&layer.weight.val()), base);
    step(&mut optimizer, layer.unfreeze());
    let steps: Vec<_> = names(&optimizer).iter().map(|name| state(&optimizer, name).step).collect();
    assert_eq!(steps, [2, 2, 2]);
}

#[test]
fn state_is_held_from_the_first_gradient_until_it_is_forgotten() {
    const STATE_BYTES: u64 = 8 * 600 * 600;
    let mut optimizer = adamw(StepOptions::default());
    let model = model(&[[2, 2], [600, 600]]);
    let mut grads = gradients(&model, 0);
    grads.remove::<2>(model[1].id);
    let model = optimizer.step(LR, model, grads);
    assert!(optimizer.core().held_bytes() < STATE_BYTES / 10);

    let mut model = train(&mut optimizer, model, 1..2);
    assert!(optimizer.core().held_bytes() > STATE_BYTES);
    let gone = ParamGroup::from_ids(vec![model.pop().unwrap().id]);
    assert_eq!([optimizer.forget(&gone).unwrap(), optimizer.forget(&gone).unwrap()], [1, 0]);
    assert!(optimizer.core().held_bytes() < STATE_BYTES / 10);
    train(&mut optimizer, model, 2..3);
    assert_eq!((names(&optimizer), state(&optimizer, "0").step), (vec!["0".into()], 3));
}

#[test]
fn another_shape_starts_afresh_and_another_type_goes_on() {
    let [mut changing, mut steady] = [(); 2].map(|()| optimizer(averaged_and_scheduled()));
    let shapes = [[2, 3], [2, 2]];
    let mut changed = train(&mut changing, model(&shapes), 0..2);
    let changes: [fn(Tensor<2>) -> Tensor<2>; 2] = [|_| tensor(7, [5, 3]), narrow];
    for (param, change) in changed.iter_mut().zip(changes) {
        *param = param.clone().map(|old| change(old.without_autodiff()).autodiff().require_grad());
    }
    let changed = train(&mut changing, changed, 2..3);
    let expected = train(&mut steady, model(&shapes), 0..3);

    assert_eq!([state(&changing, "0").step, state(&changing, "1").step], [1, 3]);
    assert_close(&values(&changed[1]), &values(&expected[1]), 1e-3);
    let [got, expected] =
        [changing.average(&changed), steady.average(&expected)].map(Result::unwrap);
    assert_close(&values(&got[1]), &values(&expected[1]), 1e-3);
    assert_eq!(values(&got[0]), values(&changed[0]));
}

#[test]
fn state_follows_a_parameter_to_its_new_path_and_into_the_checkpoint() {
    let config = averaged_and_scheduled();
    let mut unbroken = optimizer(config.clone());
    let mut model = train(&mut unbroken, model(&[[2, 2]; 2]), 0..2);
    model.insert(0, param(tensor(7, [2, 2])));
    let model = train(&mut unbroken, model, 2..3);
    assert_eq!(["0", "1", "2"].map(|path| state(&unbroken, path).step), [1, 3, 3]);

    let mut resumed = loaded(config, &unbroken.to_bytes().unwrap());
    let got = train(&mut resumed, under_new_ids(&model), 3..5);
    assert_eq!(weights(&got), weights(&train(&mut unbroken, model, 3..5)));
}

#[test]
fn a_replaced_parameter_never_resumes_with_the_state_of_the_old_one() {
    let config = averaged_and_scheduled();
    let mut unbroken = optimizer(config.clone());
    let mut model = train(&mut unbroken, model(&[[3, 3], [2, 2]]), 0..2);
    let old = std::mem::replace(&mut model[1], param(tensor(7, [2, 2])));
    let model = train(&mut unbroken, model, 2..3);
    let with_both = unbroken.to_bytes().unwrap();
    unbroken.forget(&ParamGroup::from_ids(vec![old.id])).unwrap();
    let with_one = unbroken.to_bytes().unwrap();
    let expected = weights(&train(&mut unbroken, model.clone(), 3..5));

    let strangers = under_new_ids(&model);
    let mut resumed = loaded(config.clone(), &with_both);
    assert_refused(&mut resumed, LR, strangers.clone(), gradients(&strangers, 3), "keeps ids");
    assert_eq!(weights(&train(&mut resumed, model, 3..5)), expected);
    assert_eq!(weights(&train(&mut loaded(config, &with_one), strangers, 3..5)), expected);
}

#[test]
fn modules_that_take_turns_resume_in_any_order() {
    let config = averaged_and_scheduled();
    let mut unbroken = optimizer(config.clone());
    let first = train(&mut unbroken, model(&[[3, 3]]), 0..2);
    let second = train(&mut unbroken, model(&[[3, 3]]), 2..3);
    let mut resumed = loaded(config, &unbroken.to_bytes().unwrap());
    let [got, expected] = [&mut resumed, &mut unbroken].map(|optimizer| {
        let models = [&second, &first].map(|model| train(optimizer, model.clone(), 3..4));
        models.map(|model| (weights(&model), weights(&optimizer.average(&model).unwrap())))
    });
    assert_eq!(got, expected);
}
