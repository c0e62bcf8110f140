//! Steps of 1000 borrowed tensors, and the host's cost of recording them.

use fusestep::wgpu::util::{BufferInitDescriptor, DeviceExt};
use fusestep::{BufferRange, CpuOptimizer, GpuOptimizer, Lent, Storage, TensorId, wgpu};

use crate::support::{MANY, Suite, change_rate, describe, gpu, ids, random, step, timed};

/// How tensors lie in the lender's memory.
#[derive(Clone, Copy)]
struct Placement {
    per_allocation: usize,
    /// Unused elements before each tensor.
    gap: usize,
}

const SHARED: Placement = Placement { per_allocation: MANY.0, gap: 0 };
const PLACEMENTS: [(&str, Placement); 3] = [
    ("step/1000x1024 borrowed, shared", SHARED),
    ("step/1000x1024 borrowed, unaligned", Placement { gap: 1, ..SHARED }),
    ("step/1000x1024 borrowed, separate", Placement { per_allocation: 1, gap: 0 }),
];

impl Placement {
    fn stride(self) -> usize {
        self.gap + MANY.1
    }

    fn allocations(self, seed: u64) -> Vec<Vec<f32>> {
        let values = random(MANY.0 * self.stride(), seed);
        values.chunks(self.per_allocation * self.stride()).map(<[f32]>::to_vec).collect()
    }

    fn slices(self, allocations: &mut [Vec<f32>]) -> impl Iterator<Item = &mut [f32]> {
        let slots = allocations.iter_mut().flat_map(move |values| values.chunks_mut(self.stride()));
        slots.map(move |slot| &mut slot[self.gap..])
    }

    fn ranges(self, seed: u64) -> Vec<BufferRange> {
        let mut ranges = Vec::new();
        for values in self.allocations(seed) {
            let buffer = gpu().device().create_buffer_init(&BufferInitDescriptor {
                label: None,
                contents: bytemuck::cast_slice(&values),
                usage: wgpu::BufferUsages::STORAGE,
            });
            let starts = (self.gap..values.len()).step_by(self.stride());
            ranges.extend(
                starts.map(|at| BufferRange::new(&buffer, 4 * at as u64, 4 * MANY.1 as u64)),
            );
        }
        ranges
    }
}

pub fn slices(suite: &mut Suite) {
    for (name, placement) in PLACEMENTS {
        let set_up = || {
            let optimizer = CpuOptimizer::new(describe(&[MANY], Storage::Borrowed)).unwrap();
            (
                ids(optimizer.description()),
                optimizer,
                [0, 1].map(|seed| placement.allocations(seed)),
            )
        };
        suite.add(name, set_up, |(ids, optimizer, [weights, grads])| {
            let tensors = ids.iter().zip(placement.slices(weights)).zip(placement.slices(grads));
            let lent =
                tensors.map(|((&id, weights), grads)| Lent::new(id).weights(weights).grads(grads));
            timed(|| optimizer.step_lent(lent).unwrap())
        });
    }
}

/// An optimizer that has taken a step, with the ranges of its gradients.
struct Bound {
    optimizer: GpuOptimizer,
    ids: Vec<TensorId>,
    grads: Vec<BufferRange>,
}

impl Bound {
    fn new(placement: Placement) -> Self {
        let mut optimizer = GpuOptimizer::new(gpu(), describe(&[MANY], Storage::Borrowed)).unwrap();
        let ids = ids(optimizer.description());
        for (&id, range) in ids.iter().zip(placement.ranges(0)) {
            optimizer.bind_weights(id, range).unwrap();
        }
        let mut bound = Self { optimizer, ids, grads: placement.ranges(1) };
        bound.bind_grads();
        step(&mut bound.optimizer);
        bound
    }

    fn bind_grads(&mut self) {
        for (&id, range) in self.ids.iter().zip(&self.grads) {
            self.optimizer.bind_grads(id, Some(range.clone())).unwrap();
        }
    }

    /// Every tensor takes over its neighbour's range.
    fn move_grads(&mut self) {
        self.grads.rotate_left(1);
        self.bind_grads();
    }
}

pub fn buffers(suite: &mut Suite) {
    for (name, placement) in PLACEMENTS {
        suite.add(name, || Bound::new(placement), |bound| step(&mut bound.optimizer));
    }
}

/// wgpu does most of its work in `finish`, so the time includes that, and making the encoder.
pub fn recording(suite: &mut Suite) {
    let changes: [(_, fn(&mut Bound)); 3] = [
        ("record/unchanged", |_| {}),
        ("record/new rate", |bound| change_rate(&mut bound.optimizer)),
        ("record/every gradient moved", Bound::move_grads),
    ];
    for (name, change) in changes {
        let record = |bound: &mut Bound| {
            let elapsed = timed(|| {
                change(bound);
                let mut encoder = gpu().device().create_command_encoder(&Default::default());
                bound.optimizer.record(&mut encoder).unwrap();
                encoder.finish()
            });
            // Frees what the dropped commands held.
            bound.optimizer.wait().unwrap();
            elapsed
        };
        suite.add(name, || Bound::new(SHARED), record);
    }
}
