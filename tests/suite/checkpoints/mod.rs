//! Checkpoints lose nothing: not in a resumed run, a conversion, a crash or a damaged file.

#[cfg(feature = "cli")]
mod command;
mod converting;
mod damage;
pub mod editing;
mod files;
mod options;
mod resuming;

use std::collections::BTreeMap;
use std::ops::Range;

use fusestep::*;

/// Every step option that leaves something to remember.
fn training() -> StepOptions {
    let scale = DynamicScale { init_scale: 64.0, growth_interval: 3, ..DynamicScale::default() };
    StepOptions {
        max_grad_norm: Some(5.0),
        loss_scale: Some(LossScale::Dynamic(scale)),
        schedule: Schedule { warmup_steps: 2, decay: Decay::Linear { steps: 9, end_factor: 0.1 } },
        ema_decay: Some(0.8),
        seed: 11,
        ..StepOptions::default()
    }
}

const MASTER: Precision =
    Precision { master_weights: true, state: StateFormat::F32, ..Precision::BF16 };

fn adamw(precision: Precision) -> Group {
    Group::new(AdamW { lr: 0.01, ..AdamW::default() }).precision(precision)
}

fn describe(group: impl Into<Group>, options: StepOptions) -> Description {
    let group = group.into();
    let mut description = Description::new(group);
    description.options = options;
    for (name, shape) in
        [("matrix", &[3, 32][..]), ("odd", &[37]), ("scalar", &[]), ("empty", &[0])]
    {
        let padding: &[usize] = if group.rule.needs_matrices() { &[1, 1] } else { &[] };
        description.add_tensor(Tensor::new(name, [shape, padding].concat()));
    }
    description
}

fn id<B: Backend>(optimizer: &Optimizer<B>, name: &str) -> TensorId {
    optimizer.description().tensors().find(|(_, tensor)| tensor.name == name).unwrap().0
}

/// The same for a name and a seed, wherever the tensor is.
fn values(tensor: &Tensor, seed: u32, scale: f32) -> Vec<f32> {
    let name = u64::from(crc32fast::hash(tensor.name.as_bytes()));
    let mut random = fastrand::Rng::with_seed(name << 32 | u64::from(seed));
    (0..tensor.elements()).map(|_| random.i32(-4096..4096) as f32 / 4096.0 * scale).collect()
}

/// Step 0 sets the weights first, and step 1 overflows.
fn train<B: Backend>(optimizer: &mut Optimizer<B>, steps: Range<u32>) {
    let description = optimizer.description().clone();
    for step in steps {
        let scale = optimizer.report().unwrap().loss_scale;
        for (id, tensor) in description.tensors() {
            if step == 0 {
                optimizer.write_weights(id, &values(tensor, u32::MAX, 1.0)).unwrap();
            }
            let mut grads = values(tensor, step, scale);
            if let Some(last) = grads.last_mut().filter(|_| step == 1) {
                *last = f32::INFINITY;
            }
            optimizer.write_grads(id, &grads).unwrap();
        }
        optimizer.step().unwrap();
    }
}

fn trained<B: Backend>(optimizer: Result<Optimizer<B>>, steps: u32) -> Optimizer<B> {
    let mut optimizer = optimizer.unwrap();
    train(&mut optimizer, 0..steps);
    optimizer
}

/// The bits of everything that can be read, by name. It does not go through a checkpoint.
fn contents<B: Backend>(optimizer: &Optimizer<B>) -> BTreeMap<String, Vec<u32>> {
    let report = optimizer.report().unwrap();
    let totals = [report.applied_steps, report.skipped_steps, report.total_non_finite];
    let mut all = BTreeMap::from([
        ("totals".into(), totals.to_vec()),
        ("loss scale".into(), vec![report.loss_scale.to_bits()]),
    ]);
    for (id, tensor) in optimizer.description().tensors() {
        let State { step, mut arrays } = optimizer.read_state(id).unwrap();
        arrays.insert("weights".into(), optimizer.read_weights(id).unwrap());
        if optimizer.description().options.ema_decay.is_some() {
            arrays.insert("average".into(), optimizer.read_average(id).unwrap());
        }
        all.insert(format!("step of {}", tensor.name), vec![step]);
        for (array, values) in arrays {
            assert!(values.iter().all(|value| value.is_finite()));
            all.insert(format!("{array} of {}", tensor.name), bytemuck::cast_vec(values));
        }
    }
    all
}

fn saved_with<B: Backend>(optimizer: &Optimizer<B>, weights: Weights) -> Vec<u8> {
    let mut bytes = Vec::new();
    optimizer.save_to(&mut bytes, weights).unwrap();
    bytes
}

fn saved<B: Backend>(optimizer: &Optimizer<B>) -> Vec<u8> {
    saved_with(optimizer, Weights::Owned)
}

fn load_with<B: Backend>(into: &mut Optimizer<B>, bytes: &[u8], how: LoadOptions) -> Result<()> {
    into.load_from(&Checkpoint::from_bytes(bytes)?, how)
}

fn loaded<B: Backend>(optimizer: Result<Optimizer<B>>, bytes: &[u8]) -> Optimizer<B> {
    let mut optimizer = optimizer.unwrap();
    load_with(&mut optimizer, bytes, LoadOptions::default()).unwrap();
    optimizer
}

/// Asserts that loading fails with `cause` in its message, and changes nothing.
#[track_caller]
fn refused<B: Backend>(into: &mut Optimizer<B>, bytes: &[u8], cause: &str) -> Error {
    refused_with(into, bytes, LoadOptions::default(), cause)
}

#[track_caller]
fn refused_with<B: Backend>(
    into: &mut Optimizer<B>,
    bytes: &[u8],
    how: LoadOptions,
    cause: &str,
) -> Error {
    let before = saved(into);
    let error = load_with(into, bytes, how).unwrap_err();
    assert!(error.to_string().contains(cause), "{error} does not mention {cause}");
    assert!(saved(into) == before, "a refused load changed the optimizer");
    error
}
