//! The device, data and timing that the benchmarks share.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, SamplingMode};
use fusestep::{AdamW, Backend, Description, Gpu, Optimizer, Storage, Tensor, TensorId};

/// Many small tensors: their count, and the elements in each.
pub const MANY: (usize, usize) = (1000, 1024);
/// One tensor with as many elements as [`MANY`] has in all.
pub const ONE: (usize, usize) = (1, MANY.0 * MANY.1);
/// One tensor that outgrows most caches.
pub const LARGE: (usize, usize) = (1, 1 << 22);

/// Makes an optimizer on one backend.
pub type New<'a, B> = &'a dyn Fn(Description) -> Optimizer<B>;

/// Opened on first use, so that the CPU's benchmarks need no adapter.
pub fn gpu() -> &'static Gpu {
    static GPU: LazyLock<Gpu> = LazyLock::new(|| {
        let gpu = Gpu::open().unwrap();
        eprintln!("The adapter is {}.", gpu.device().adapter_info().name);
        gpu
    });
    &GPU
}

/// The benchmarks of one backend.
pub struct Suite<'a>(BenchmarkGroup<'a, WallTime>);

impl<'a> Suite<'a> {
    pub fn new(criterion: &'a mut Criterion, backend: &str) -> Self {
        let mut group = criterion.benchmark_group(backend);
        group.sampling_mode(SamplingMode::Flat);
        Self(group)
    }

    /// `set_up` runs once, and only if the benchmark is selected. `run` says how long it took,
    /// so that it can leave out its preparations.
    pub fn add<S>(
        &mut self,
        name: &str,
        set_up: impl Fn() -> S,
        mut run: impl FnMut(&mut S) -> Duration,
    ) {
        let mut state = None;
        self.0.bench_function(name, |bencher| {
            let state = state.get_or_insert_with(&set_up);
            bencher.iter_custom(|runs| (0..runs).map(|_| run(state)).sum());
        });
    }
}

pub fn timed<T>(work: impl FnOnce() -> T) -> Duration {
    let start = Instant::now();
    let result = std::hint::black_box(work());
    let elapsed = start.elapsed();
    drop(result);
    elapsed
}

/// Times a step to its completion.
pub fn step<B: Backend>(optimizer: &mut Optimizer<B>) -> Duration {
    timed(|| optimizer.step().and_then(|()| optimizer.wait()).unwrap())
}

/// Runs of equal tensors, as count and elements.
pub fn describe(sizes: &[(usize, usize)], storage: Storage) -> Description {
    let mut description = Description::new(AdamW::default());
    let each = sizes.iter().flat_map(|&(count, elements)| std::iter::repeat_n(elements, count));
    for (index, elements) in each.enumerate() {
        description.add_tensor(Tensor::new(index.to_string(), [elements]).storage(storage));
    }
    description
}

pub fn ids(description: &Description) -> Vec<TensorId> {
    description.tensors().map(|(id, _)| id).collect()
}

/// Seeded values from -1 to 1.
pub fn random(len: usize, seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| 2.0 * random.f32() - 1.0).collect()
}

/// Gives every tensor random weights and gradients, and takes the first step.
pub fn started<B: Backend>(mut optimizer: Optimizer<B>) -> Optimizer<B> {
    for (seed, (id, tensor)) in (0..).zip(optimizer.description().clone().tensors()) {
        let len = tensor.elements() as usize;
        optimizer.write_weights(id, &random(len, 2 * seed)).unwrap();
        optimizer.write_grads(id, &random(len, 2 * seed + 1)).unwrap();
    }
    step(&mut optimizer);
    optimizer
}

/// Sets a rate that differs from the one before.
pub fn change_rate<B: Backend>(optimizer: &mut Optimizer<B>) {
    let (id, group) = optimizer.description().groups().next().unwrap();
    let lr = if group.rule.lr() == 1e-3 { 2e-3 } else { 1e-3 };
    optimizer.set_lr(id, lr).unwrap();
}
