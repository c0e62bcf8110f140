//! Models, gradients and comparisons for the other modules.

use burn::module::Param;
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::{DType, DeviceKind};
use fusestep_burn::fusestep::{AdamW, Checkpoint, State, StepOptions};
use fusestep_burn::{FusedConfig, FusedOptimizer};

pub const LR: f64 = 0.05;

/// A module whose parameters have the paths "0", "1" and so on.
pub type Model = Vec<Param<Tensor<2>>>;

pub fn device() -> Device {
    let device = Device::wgpu(DeviceKind::DefaultDevice).autodiff();
    fusestep_burn::attach(&device).unwrap();
    device
}

pub fn optimizer(config: FusedConfig) -> FusedOptimizer {
    config.init(&device()).unwrap()
}

pub fn adamw(options: StepOptions) -> FusedOptimizer {
    optimizer(FusedConfig::new(AdamW::default()).with_options(options))
}

pub fn loaded(config: FusedConfig, bytes: &[u8]) -> FusedOptimizer {
    let mut optimizer = optimizer(config);
    optimizer.load_from(&Checkpoint::from_bytes(bytes).unwrap()).unwrap();
    optimizer
}

pub fn numbers(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| 2.0 * rng.f32() - 1.0).collect()
}

pub fn tensor(seed: u64, shape: [usize; 2]) -> Tensor<2> {
    let data = TensorData::new(numbers(seed, shape[0] * shape[1]), shape);
    Tensor::from_data(data, &device().without_autodiff())
}

pub fn narrow(tensor: Tensor<2>) -> Tensor<2> {
    Tensor::from_data(tensor.to_data(), (&tensor.device(), DType::F16))
}

pub fn param(tensor: Tensor<2>) -> Param<Tensor<2>> {
    Param::from_tensor(tensor.autodiff())
}

/// Equal shapes give equal weights, under new ids.
pub fn model(shapes: &[[usize; 2]]) -> Model {
    shapes.iter().zip(0..).map(|(&shape, seed)| param(tensor(seed, shape))).collect()
}

pub fn under_new_ids(model: &Model) -> Model {
    model.iter().map(|old| param(old.val().without_autodiff())).collect()
}

pub fn gradient(step: u64, index: usize, shape: [usize; 2]) -> Tensor<2> {
    tensor(1000 * (step + 1) + index as u64, shape)
}

/// A seeded gradient for every parameter, frozen or not.
pub fn gradients(model: &Model, step: u64) -> GradientsParams {
    let mut grads = GradientsParams::new();
    for (index, param) in model.iter().enumerate() {
        let gradient = gradient(step, index, param.dims());
        grads.register(
            param.id,
            if param.dtype() == DType::F16 { narrow(gradient) } else { gradient },
        );
    }
    grads
}

pub fn train(optimizer: &mut FusedOptimizer, model: Model, steps: std::ops::Range<u64>) -> Model {
    steps.fold(model, |model, step| {
        let grads = gradients(&model, step);
        optimizer.step(LR, model, grads)
    })
}

pub fn values<const D: usize>(tensor: &Tensor<D>) -> Vec<f32> {
    tensor.to_data().iter().collect()
}

pub fn weights(model: &[Param<Tensor<2>>]) -> Vec<f32> {
    model.iter().flat_map(|param| values(param)).collect()
}

pub fn state(optimizer: &FusedOptimizer, path: &str) -> State {
    let core = optimizer.core();
    core.read_state(core.find(path).unwrap()).unwrap()
}

#[track_caller]
pub fn assert_close(got: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(got.len(), expected.len());
    for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
        let close = (got - expected).abs() <= tolerance * expected.abs().max(1.0);
        assert!(close, "element {index} is {got}, but should be {expected}");
    }
}
