//! Seeded random sequences of the public calls. Each call either does what a plain model of the
//! run expects, or fails and changes nothing.

mod calls;
mod checkpoints;
mod model;
mod steps;

use std::collections::BTreeMap;

use fusestep::*;

use crate::buffers::{cramped_gpu, submit, upload};
use crate::rows::Resize;
use crate::support::gpu;
use model::Model;

const CALLS: u32 = 150;

/// What differs between the backends.
trait Subject: Backend + Sized {
    const STORAGES: &[Storage] = &[Storage::Owned];

    /// Gives a borrowed tensor new, zeroed buffers.
    fn lend(_: &mut Optimizer<Self>, _: TensorId) {}

    /// The backend's second way to take a step.
    fn step_otherwise(optimizer: &mut Optimizer<Self>) -> Result<()> {
        optimizer.step()
    }
}

impl Subject for InF64 {}

impl Subject for OnCpu {
    fn step_otherwise(optimizer: &mut CpuOptimizer) -> Result<()> {
        optimizer.step_lent([]).map(drop)
    }
}

impl Subject for OnGpu {
    const STORAGES: &[Storage] =
        &[Storage::Owned, Storage::Owned, Storage::BorrowedGrads, Storage::Borrowed];

    fn lend(optimizer: &mut GpuOptimizer, id: TensorId) {
        let (gpu, tensor) =
            (optimizer.gpu().clone(), optimizer.description().tensor(id).unwrap().clone());
        let precision = optimizer.description().group(tensor.group).unwrap().precision;
        let range = |format: Format| {
            let bytes = tensor.elements() * format.size() as u64;
            BufferRange::new(&upload(&gpu, &vec![0_u32; bytes as usize / 4 + 4]).buffer, 0, bytes)
        };
        if tensor.storage == Storage::Borrowed {
            optimizer.bind_weights(id, range(precision.params)).unwrap();
        }
        if tensor.storage != Storage::Owned {
            optimizer.bind_grads(id, Some(range(precision.grads))).unwrap();
        }
    }

    fn step_otherwise(optimizer: &mut GpuOptimizer) -> Result<()> {
        submit(&optimizer.gpu().clone(), |encoder| optimizer.record(encoder))
    }
}

/// An optimizer, and what it should hold.
struct Trial<'a, B: Backend> {
    optimizer: Optimizer<B>,
    model: Model,
    new: &'a dyn Fn(Description) -> Result<Optimizer<B>>,
    random: fastrand::Rng,
    /// Each checkpoint so far, with the model at that time.
    saves: Vec<(Vec<u8>, Model)>,
    /// Every id that the run has had. Some of them are no longer valid.
    tensor_ids: Vec<(String, TensorId)>,
}

type Call<B> = fn(&mut Trial<B>) -> Result<()>;

/// Asserts that a call fails exactly if the model says that it must.
#[track_caller]
fn judged<T: std::fmt::Debug>(outcome: Result<T>, is_valid: bool) -> Result<T> {
    assert_eq!(outcome.is_ok(), is_valid, "{outcome:?}");
    outcome
}

fn run<B: Subject>(seeds: std::ops::Range<u64>, new: &dyn Fn(Description) -> Result<Optimizer<B>>)
where
    Optimizer<B>: Resize,
{
    macro_rules! weighted {
        ($($weight:literal $name:ident),*) => {
            [$(vec![(stringify!($name), (|trial| trial.$name()) as Call<B>); $weight]),*].concat()
        };
    }
    let calls = weighted!(
        12 step, 4 add_tensors, 2 remove_tensors, 1 rename_tensors, 1 add_group, 1 remove_group,
        3 replace_group, 2 set_rule, 3 set_options, 1 restart_schedule, 2 set_frozen,
        1 set_lr_scale, 1 set_column_rates, 2 write_mask, 1 write_weights, 1 write_average,
        1 write_state, 2 resize, 2 swap_in_average, 3 swap_back, 3 save, 4 load, 1 reopen
    );
    let mut successes = BTreeMap::new();
    for seed in seeds.start..seeds.end + 10 {
        // Further seeds run only until every call has succeeded once.
        if seed >= seeds.end && calls.iter().all(|(name, _)| successes.contains_key(name)) {
            break;
        }
        let mut random = fastrand::Rng::with_seed(seed);
        let model = Model::new(&mut random);
        let optimizer = new(model.describe([]).0).unwrap();
        let mut trial =
            Trial { optimizer, model, new, random, saves: Vec::new(), tensor_ids: Vec::new() };
        for index in 0..CALLS {
            let (name, call) = calls[trial.random.usize(..calls.len())];
            println!("seed {seed}, call {index}: {name}");
            let before = trial.model.clone();
            match call(&mut trial) {
                Ok(()) => *successes.entry(name).or_insert(0) += 1,
                Err(_) => trial.model = before,
            }
            trial.model.assert_describes(&trial.optimizer);
        }
    }
    assert!(calls.iter().all(|(name, _)| successes.contains_key(name)), "{successes:?}");
}

#[test]
fn on_a_gpu() {
    run(0..4, &|description| GpuOptimizer::new(gpu(), description));
}

#[test]
fn on_a_gpu_with_small_bindings() {
    run(40..44, &|description| GpuOptimizer::new(cramped_gpu(), description));
}

#[test]
fn on_the_cpu() {
    run(0..60, &CpuOptimizer::new);
}

#[test]
fn in_the_reference() {
    run(60..80, &Reference::new);
}
