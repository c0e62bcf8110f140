//! Mistakes get an error that names the cause, and change nothing.

use burn::module::{Param, ParamGroup};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::wgpu::{WgpuSetup, wgpu};
use fusestep_burn::fusestep::{AdamW, StepOptions};
use fusestep_burn::{Error, FusedConfig, FusedOptimizer};

use crate::support::*;

#[track_caller]
pub fn assert_refused(
    optimizer: &mut FusedOptimizer,
    lr: f64,
    model: Model,
    grads: GradientsParams,
    cause: &str,
) {
    let (before, steps) = (weights(&model), optimizer.report().unwrap().applied_steps);
    let refused = optimizer.try_step(lr, model, grads).unwrap_err();
    assert!(refused.to_string().contains(cause), "{refused}");
    assert_eq!(weights(&refused.module), before);
    assert_eq!(optimizer.report().unwrap().applied_steps, steps);
}

#[test]
fn another_backend_is_named() {
    let flex = Device::flex().autodiff();
    let error = FusedConfig::new(AdamW::default()).init(&flex).err().unwrap().to_string();
    assert!(error.contains("wgpu backend") && error.contains("Flex"), "{error}");

    let mut optimizer = adamw(StepOptions::default());
    let elsewhere = vec![Param::from_tensor(Tensor::ones([2, 2], &flex))];
    assert_refused(&mut optimizer, LR, elsewhere, GradientsParams::new(), "Flex");

    let (model, mut grads) = (model(&[[2, 2]]), GradientsParams::new());
    grads.register(model[0].id, Tensor::<2>::ones([2, 2], &flex));
    assert_refused(&mut optimizer, LR, model, grads, "the gradient of 0 is on");
    assert!(matches!(
        optimizer.scale_loss(Tensor::<1>::ones([1], &flex)),
        Err(Error::OtherDevice { .. })
    ));
}

#[test]
fn bad_options_are_refused_at_once() {
    let config = FusedConfig::new(AdamW { betas: (0.9, 1.5), ..Default::default() });
    assert!(config.init(&device()).err().unwrap().to_string().contains("betas"));
    let config = FusedConfig::new(AdamW::default()).with_lr_scale(ParamGroup::all(), f64::NAN);
    assert!(matches!(config.init(&device()), Err(Error::LrScale { .. })));
}

#[test]
fn a_loss_from_an_earlier_copy_of_the_module_does_not_train_nothing_without_a_word() {
    let earlier = model(&[[2, 2]]);
    let model = under_new_ids(&earlier);
    let grads = GradientsParams::from_grads(earlier[0].val().sum().backward(), &model);
    assert_refused(&mut adamw(StepOptions::default()), LR, model, grads, "train nothing");
}

#[test]
fn bad_steps_leave_the_run_as_it_was() {
    let options = StepOptions { ema_decay: Some(0.9), ..Default::default() };
    let mut optimizer = adamw(options);
    let good = train(&mut optimizer, model(&[[2, 3]]), 0..1);

    assert_refused(&mut optimizer, f64::NAN, good.clone(), gradients(&good, 1), "lr");
    assert_refused(&mut optimizer, LR, good.valid(), gradients(&good, 1), "autodiff");
    let transposed = good[0].clone().map(|tensor| tensor.transpose().detach().require_grad());
    let misshapen = gradients(&vec![transposed.clone()], 1);
    assert_refused(&mut optimizer, LR, good.clone(), misshapen, "its gradient has [3, 2]");
    let tied = vec![good[0].clone(), transposed];
    assert_refused(&mut optimizer, LR, tied, gradients(&good, 1), "share an id");
    assert_refused(&mut optimizer, LR, under_new_ids(&good), gradients(&good, 1), "train nothing");

    let expected = train(&mut adamw(options), model(&[[2, 3]]), 0..2);
    assert_eq!(weights(&train(&mut optimizer, good, 1..2)), weights(&expected));
}

#[test]
fn a_device_started_elsewhere_needs_its_setup() {
    let instance = wgpu::Instance::default();
    let adapter = pollster::block_on(instance.request_adapter(&Default::default())).unwrap();
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default())).unwrap();
    let setup = WgpuSetup { backend: adapter.get_info().backend, instance, adapter, device, queue };
    let device = Device::wgpu_options().setup(setup.clone()).init().unwrap().autodiff();
    let config = FusedConfig::new(AdamW { weight_decay: 0.0, ..Default::default() });
    assert!(matches!(config.init(&device), Err(Error::AlreadyStarted)));

    fusestep_burn::attach_setup(&device, &setup).unwrap();
    let model = vec![Param::<Tensor<2>>::from_data([[1.0]], &device)];
    let mut grads = GradientsParams::new();
    grads.register(model[0].id, Tensor::<2>::from_data([[3.0]], &device));
    assert_close(&weights(&config.init(&device).unwrap().step(0.25, model, grads)), &[0.75], 1e-6);
}
