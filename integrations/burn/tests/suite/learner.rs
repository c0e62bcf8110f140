//! Burn's `Learner` trains, saves and resumes with the fused optimizer.

use std::path::Path;
use std::sync::{Arc, Mutex};

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Param;
use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use burn::train::{InferenceStep, Learner, SupervisedTraining, TrainOutput, TrainStep};
use fusestep_burn::fusestep::StepOptions;

use crate::support::*;

const BATCHES: u64 = 3;

/// Its gradient is the batch itself, so `support::train` gives the expected weights.
#[derive(Module, Debug)]
struct Slope {
    weights: Param<Tensor<2>>,
}

impl TrainStep for Slope {
    type Input = Tensor<2>;
    type Output = ();

    fn step(&self, batch: Tensor<2>) -> TrainOutput<()> {
        TrainOutput::new(self, (self.weights.val() * batch).sum().backward(), ())
    }

    fn optimize(
        self,
        optimizer: &mut ModuleOptimizer,
        lr: ModuleLearningRate,
        grads: GradientsParams,
    ) -> Self {
        fusestep_burn::optimize(self, optimizer, lr, grads)
    }
}

impl InferenceStep for Slope {
    type Input = Tensor<2>;
    type Output = ();

    fn step(&self, _: Tensor<2>) {}
}

struct Batches;

impl Batcher<u64, Tensor<2>> for Batches {
    fn batch(&self, steps: Vec<u64>, _: &Device) -> Tensor<2> {
        gradient(steps[0], 0, [3, 3])
    }
}

fn learn(
    directory: &Path,
    optimizer: ModuleOptimizer,
    epochs: usize,
    resume_after: Option<usize>,
) -> Vec<f32> {
    let loader = || {
        DataLoaderBuilder::new(Batches)
            .batch_size(1)
            .set_device(device())
            .build(InMemDataset::new((0..BATCHES).collect()))
    };
    let mut training = SupervisedTraining::new(directory, loader(), loader())
        .with_default_checkpointers()
        .with_application_logger(None)
        .num_epochs(epochs);
    if let Some(epoch) = resume_after {
        training = training.checkpoint(epoch);
    }
    let slope = Slope { weights: model(&[[3, 3]]).remove(0) };
    let result = training.launch(Learner::new(slope, optimizer, LR));
    assert!(result.error.is_none(), "{:?}", result.error);
    values(&result.model.weights)
}

#[test]
fn a_learner_trains_and_resumes_from_its_own_checkpoint() {
    let directory = tempfile::tempdir().unwrap();
    let mut by_hand = adamw(StepOptions::default());
    let first_epoch = train(&mut by_hand, model(&[[3, 3]]), 0..BATCHES);
    let optimizer = adamw(StepOptions::default()).into_learner();
    assert_eq!(learn(directory.path(), optimizer, 1, None), weights(&first_epoch));

    let second_epoch = train(&mut by_hand, first_epoch, 0..BATCHES);
    let resumed = Arc::new(Mutex::new(adamw(StepOptions::default())));
    let optimizer = fusestep_burn::for_learner(resumed.clone());
    assert_eq!(learn(directory.path(), optimizer, 2, Some(1)), weights(&second_epoch));
    assert_eq!(state(&resumed.lock().unwrap(), "weights"), state(&by_hand, "0"));
}

#[test]
#[should_panic(expected = "call `fusestep_burn::optimize`")]
fn a_model_without_the_hook_is_told_so() {
    let model = model(&[[1, 1]]);
    let grads = gradients(&model, 0);
    adamw(StepOptions::default()).into_learner().step(LR, model, grads);
}

#[test]
#[should_panic(expected = "needs the optimizer that `into_learner`")]
fn the_hook_with_another_optimizer_is_told_so() {
    fusestep_burn::optimize(
        model(&[[1, 1]]),
        &mut AdamWConfig::new().init(),
        LR.into(),
        GradientsParams::new(),
    );
}
