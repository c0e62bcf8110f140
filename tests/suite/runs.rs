//! Seeded runs, and ways to tell whether two optimizers agree.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash};

use fusestep::{
    Backend, Description, Format, Group, Optimizer, Precision, Reference, StateFormat, StepOptions,
    Tensor, TensorId, compare,
};

/// Mixes that, with the default and the presets, reach every path of loading and storing.
pub const F16_MASTER: Precision = Precision {
    params: Format::F16,
    grads: Format::F16,
    state: StateFormat::F32,
    master_weights: true,
    ..Precision::BF16
};
pub const F32: Precision = Precision {
    params: Format::F32,
    grads: Format::F32,
    state: StateFormat::F32,
    ..Precision::BF16
};
pub const PRECISIONS: [Precision; 4] = [F32, Precision::BF16, Precision::COMPACT, F16_MASTER];

/// The options that change which kernels run, without making results depend on the norm's last
/// digits.
pub fn all_kernels() -> StepOptions {
    StepOptions {
        skip_non_finite: true,
        zero_grads: true,
        ema_decay: Some(0.5),
        ..StepOptions::default()
    }
}

pub fn random(seed: impl Hash) -> fastrand::Rng {
    fastrand::Rng::with_seed(rustc_hash::FxBuildHasher.hash_one(seed))
}

/// Values from -1 to 1.
pub fn uniform(seed: impl Hash, len: u64) -> Vec<f32> {
    let mut random = random(seed);
    (0..len).map(|_| random.f32() * 2.0 - 1.0).collect()
}

/// Data goes by a tensor's name, so that it is the same in any description.
pub fn weights_of(tensor: &Tensor) -> Vec<f32> {
    uniform(&tensor.name, tensor.elements())
}

pub fn grads_of(tensor: &Tensor, step: u32) -> Vec<f32> {
    uniform((&tensor.name, step), tensor.elements())
}

pub fn mask_of(tensor: &Tensor, step: u32) -> Vec<u32> {
    uniform((step, &tensor.name), tensor.rows()).iter().map(|&draw| u32::from(draw > 0.0)).collect()
}

/// Tensors called `t0`, `t1` and so on.
pub fn describe<const N: usize>(
    group: impl Into<Group>,
    options: StepOptions,
    shapes: [&[usize]; N],
) -> (Description, [TensorId; N]) {
    let mut description = Description::new(group);
    description.options = options;
    let add =
        |index: usize| description.add_tensor(Tensor::new(format!("t{index}"), shapes[index]));
    let ids = std::array::from_fn(add);
    (description, ids)
}

pub fn tensors<B: Backend>(optimizer: &Optimizer<B>) -> Vec<(TensorId, Tensor)> {
    optimizer.description().tensors().map(|(id, tensor)| (id, tensor.clone())).collect()
}

pub fn write_weights<B: Backend>(optimizer: &mut Optimizer<B>) {
    for (id, tensor) in tensors(optimizer) {
        optimizer.write_weights(id, &weights_of(&tensor)).unwrap();
    }
}

/// Gives every tensor the gradients of `step`, and its mask if it has rows and can take one.
pub fn feed<B: Backend>(optimizer: &mut Optimizer<B>, step: u32) {
    for (id, tensor) in tensors(optimizer) {
        optimizer.write_grads(id, &grads_of(&tensor, step)).unwrap();
        let rule = optimizer.description().group(tensor.group).unwrap().rule;
        if tensor.shape.len() > 1 && rule.supports_rows() && !rule.needs_matrices() {
            optimizer.write_mask(id, Some(&mask_of(&tensor, step))).unwrap();
        }
    }
}

/// Runs `steps` steps from seeded weights.
pub fn trained<B: Backend>(optimizer: fusestep::Result<Optimizer<B>>, steps: u32) -> Optimizer<B> {
    let mut optimizer = optimizer.unwrap();
    write_weights(&mut optimizer);
    for step in 0..steps {
        feed(&mut optimizer, step);
        optimizer.step().unwrap();
    }
    optimizer
}

#[track_caller]
pub fn assert_matches<B: Backend>(optimizer: &Optimizer<B>, reference: &Reference) {
    let comparison = compare(optimizer, reference).unwrap();
    assert!(comparison.passed() && comparison.worst().is_some(), "{comparison}");
}

#[track_caller]
pub fn assert_close(got: impl Into<f64>, expected: f64, relative: f64) {
    let got = got.into();
    assert!((got - expected).abs() <= relative * expected.abs(), "{got:e} is not {expected:e}");
}

pub fn mean(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value)).sum::<f64>() / values.len() as f64
}

/// The bits of step counts, weights, state and averages, by tensor and array.
#[derive(Default)]
pub struct Snapshot(pub BTreeMap<(String, String), Vec<u32>>);

impl Snapshot {
    pub fn of<B: Backend>(optimizer: &Optimizer<B>) -> Self {
        let ids = optimizer.description().tensors().map(|(id, _)| id);
        Self(ids.flat_map(|id| Self::of_tensor(optimizer, id).0).collect())
    }

    pub fn of_tensor<B: Backend>(optimizer: &Optimizer<B>, id: TensorId) -> Self {
        let description = optimizer.description();
        let state = optimizer.read_state(id).unwrap();
        let mut arrays = state.arrays;
        arrays.insert("step".into(), vec![state.step as f32]);
        arrays.insert("weights".into(), optimizer.read_weights(id).unwrap());
        if description.options.ema_decay.is_some() {
            arrays.insert("average".into(), optimizer.read_average(id).unwrap());
        }
        let name = &description.tensor(id).unwrap().name;
        let entry = |(array, values): (String, Vec<f32>)| {
            assert!(values.iter().all(|value| value.is_finite()), "{name} {array} is not finite");
            ((name.clone(), array), bytemuck::cast_vec(values))
        };
        Self(arrays.into_iter().map(entry).collect())
    }

    /// Asserts that `other` has all of these arrays, bit for bit.
    #[track_caller]
    pub fn assert_within(&self, other: &Self, context: impl std::fmt::Debug) {
        assert!(!self.0.is_empty());
        for (key, bits) in &self.0 {
            assert_same(bits, &other.0[key], (&context, key));
        }
    }
}

/// Like `assert_eq`, without printing long arrays.
#[track_caller]
pub fn assert_same<T: PartialEq + std::fmt::Debug>(
    a: &[T],
    b: &[T],
    context: impl std::fmt::Debug,
) {
    assert_eq!(a.len(), b.len(), "{context:?}");
    if let Some(index) = (0..a.len()).find(|&index| a[index] != b[index]) {
        panic!("{context:?}: {:?} and {:?} differ at {index} of {}", a[index], b[index], a.len());
    }
}
