//! Groups, rates, clipping, loss scaling, compact state and statistics reach the core.

use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::{Module, ParamGroup};
use burn::optim::GradientsParams;
use fusestep_burn::FusedConfig;
use fusestep_burn::fusestep::{
    AdamW, DynamicScale, Group, LossScale, Precision, Sgd, StateFormat, StepOptions,
};

use crate::support::*;

#[test]
fn groups_and_rates_go_by_the_last_match() {
    let start = model(&[[2, 2]; 3]);
    let config = FusedConfig::new(AdamW::default())
        .with_group(ParamGroup::all(), Sgd { maximize: true, ..Default::default() })
        .with_group(ParamGroup::from_ids(vec![start[1].id]), Sgd::default());
    let rates = ModuleLrScheduler::new(0.5).with_group(ParamGroup::from_path("2"), 0.25).step();
    let (mut optimizer, grads) = (optimizer(config), gradients(&start, 0));
    let model = optimizer.step(rates, start.clone(), grads);
    for (index, factor) in [0.5, -0.5, 0.25].into_iter().enumerate() {
        let expected = start[index].val() + gradient(0, index, [2, 2]) * factor;
        assert_close(&values(&model[index]), &values(&expected), 1e-6);
    }
    assert_eq!(optimizer.report().unwrap().lr, 0.5);
}

#[test]
fn clipping_goes_by_the_norm_of_all_gradients() {
    let options = StepOptions { max_grad_norm: Some(0.5), ..Default::default() };
    let mut optimizer = optimizer(FusedConfig::new(Sgd::default()).with_options(options));
    let start = model(&[[4, 4]; 2]);
    let model = train(&mut optimizer, start.clone(), 0..1);
    let grads = [0, 1].map(|index| values(&gradient(0, index, [4, 4]))).concat();
    let norm = grads.iter().map(|grad| grad * grad).sum::<f32>().sqrt();
    let clipped = weights(&start)
        .into_iter()
        .zip(grads)
        .map(|(weight, grad)| weight - LR as f32 * grad * 0.5 / norm);
    assert_close(&weights(&model), &clipped.collect::<Vec<_>>(), 1e-6);
    assert_close(&[optimizer.report().unwrap().grad_norm.unwrap() as f32], &[norm], 1e-6);
}

#[test]
fn a_dynamic_loss_scale_backs_off_and_cancels_out() {
    let scale = DynamicScale { init_scale: 1024.0, ..Default::default() };
    let options = StepOptions { loss_scale: Some(LossScale::Dynamic(scale)), ..Default::default() };
    let mut optimizer = optimizer(FusedConfig::new(Sgd::default()).with_options(options));
    let mut model = model(&[[2, 2]]);
    let start = weights(&model);
    // The second slope overflows once it is scaled.
    for (slope, scale, good_steps) in [(1.0, 1024.0, 1.0), (1e37, 1024.0, 1.0), (1.0, 512.0, 2.0)] {
        let loss = model[0].val().sum() * slope;
        let scaled = optimizer.scale_loss(loss.clone()).unwrap();
        let grads = GradientsParams::from_grads(scaled.backward(), &model);
        model = optimizer.step(LR, model, grads);
        assert_eq!(values(&scaled)[0], values(&loss)[0] * scale);
        assert_eq!(optimizer.report().unwrap().skipped, slope > 1.0);
        let expected: Vec<_> = start.iter().map(|weight| weight - good_steps * LR as f32).collect();
        assert_close(&weights(&model), &expected, 1e-6);
    }
    model.push(param(tensor(1, [1, 1])));
    train(&mut optimizer, model, 0..1);
    assert_eq!(optimizer.report().unwrap().loss_scale, 512.0, "a new parameter keeps the scale");
}

#[test]
fn int8_state_is_small_and_stays_near_f32() {
    let [(full, full_bytes), (compact, compact_bytes)] =
        [StateFormat::F32, StateFormat::Int8].map(|state| {
            let group =
                Group::new(AdamW::default()).precision(Precision { state, ..Default::default() });
            let mut optimizer = optimizer(FusedConfig::new(group));
            (
                weights(&train(&mut optimizer, model(&[[256, 256]]), 0..4)),
                optimizer.core().held_bytes(),
            )
        });
    assert!(3 * compact_bytes < full_bytes);
    assert_close(&compact, &full, LR as f32 / 2.0);
}

#[test]
fn statistics_give_the_norms_by_path_and_show_the_rate_factors() {
    let config = FusedConfig::new(Sgd::default())
        .with_lr_scale(ParamGroup::all(), 0.5)
        .with_lr_scale(ParamGroup::from_path("2"), 0.1);
    let (mut optimizer, mut model) = (optimizer(config), model(&[[4, 4]; 3]));
    model = train(&mut optimizer, model, 0..1);
    assert!(optimizer.statistics().unwrap().is_empty());

    optimizer.set_options(StepOptions { statistics: true, ..Default::default() }).unwrap();
    model[1] = model[1].clone().no_grad();
    model = train(&mut optimizer, model, 1..2);
    let statistics = optimizer.statistics().unwrap();
    assert_eq!(statistics.len(), 2);
    let norm = |values: Vec<f32>| values.iter().map(|value| value * value).sum::<f32>().sqrt();
    for ((path, norms), (index, factor)) in statistics.into_iter().zip([(0, 0.5), (2, 0.1)]) {
        assert_eq!(path, index.to_string());
        let grad = norm(values(&gradient(1, index, [4, 4])));
        let got = [norms.grad, norms.weight, norms.update].map(|norm| norm as f32);
        assert_close(&got, &[grad, norm(values(&model[index])), LR as f32 * factor * grad], 1e-6);
    }
}

#[test]
fn a_huge_loss_scale_cancels_out() {
    let options =
        StepOptions { loss_scale: Some(LossScale::Fixed(2_f64.powi(67))), ..Default::default() };
    let (mut optimizer, model) =
        (optimizer(FusedConfig::new(Sgd::default()).with_options(options)), model(&[[8, 8]]));
    let expected = values(&(model[0].val() - LR));
    let grads = optimizer.scale_loss(model[0].val().sum()).unwrap().backward();
    let grads = GradientsParams::from_grads(grads, &model);
    assert_close(&weights(&optimizer.step(LR, model, grads)), &expected, 1e-6);
}
