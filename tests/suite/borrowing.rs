//! Borrowed memory ends up as owned memory would, and the bytes around it survive.

use std::ops::Range;

use fusestep::half::{bf16, f16};
use fusestep::*;

use crate::buffers::*;
use crate::runs::*;

const STEPS: u32 = 2;
const MIXES: [Precision; 6] = [
    F32,
    Precision::BF16,
    Precision::COMPACT,
    F16_MASTER,
    Precision { grads: Format::Bf16, ..F32 },
    Precision { params: Format::F16, ..F32 },
];

/// Random tensors, most of which lend their weights too, and the same ones owned.
fn descriptions(random: &mut fastrand::Rng, precision: Precision) -> [Description; 2] {
    let group = Group::new(AdamW { lr: 0.05, ..AdamW::default() }).precision(precision);
    let (mut borrowed, []) = describe(group, all_kernels(), []);
    let mut owned = borrowed.clone();
    for index in 0..random.usize(1..7) {
        let most = random.choice([8, 300, 20_000]).unwrap();
        let len = random.usize(..most);
        let row_len = if precision.state == StateFormat::Int8 { 32 } else { 1 };
        // Masks double the pipelines to build, so only two mixes have them.
        let masked = [F32, Precision::COMPACT].contains(&precision) && random.usize(..3) == 0;
        let shape = if masked { vec![len / row_len, row_len] } else { vec![len] };
        let tensor = Tensor::new(index.to_string(), shape);
        let storage =
            if random.usize(..4) == 0 { Storage::BorrowedGrads } else { Storage::Borrowed };
        borrowed.add_tensor(tensor.clone().storage(storage));
        owned.add_tensor(tensor);
    }
    [borrowed, owned]
}

/// The host's copy of some buffers, with random guard bytes between their ranges.
struct Pools {
    bytes: Vec<Vec<u8>>,
    alignment: usize,
}

type Place = (usize, Range<usize>);

impl Pools {
    fn guard(&mut self, random: &mut fastrand::Rng, pool: usize) {
        let most = random.choice([1, 1, 40, 40, 40_000]).unwrap();
        let end = (self.bytes[pool].len() + random.usize(..most)).next_multiple_of(self.alignment);
        self.bytes[pool].resize_with(end.max(self.alignment), || random.u8(..));
    }

    fn place(&mut self, random: &mut fastrand::Rng, pools: Range<usize>, data: &[u8]) -> Place {
        let pool = random.usize(pools);
        self.guard(random, pool);
        let start = self.bytes[pool].len();
        self.bytes[pool].extend(data);
        (pool, start..start + data.len())
    }

    fn at(&mut self, (pool, range): &Place) -> &mut [u8] {
        &mut self.bytes[*pool][range.clone()]
    }
}

fn check_layout(seed: usize) {
    let (gpu, random, precision) = (cramped_gpu(), &mut random(seed), MIXES[seed % MIXES.len()]);
    let [borrowed, owned] = descriptions(random, precision);
    let owned = trained(GpuOptimizer::new(gpu, owned), STEPS);
    let mut optimizer = GpuOptimizer::new(gpu, borrowed).unwrap();

    // Masks have the last pool to themselves.
    let masks = random.usize(1..4);
    let mut pools =
        Pools { bytes: vec![vec![]; masks + 1], alignment: random.choice([4, 16]).unwrap() };
    let mut places = Vec::new();
    for (id, tensor) in tensors(&optimizer) {
        let weights = stored(precision.params, &weights_of(&tensor));
        let weights =
            (tensor.storage == Storage::Borrowed).then(|| pools.place(random, 0..masks, &weights));
        let steps = (0..STEPS).map(|step| {
            let grads = stored(precision.grads, &grads_of(&tensor, step));
            let mask = bytemuck::cast_slice(&mask_of(&tensor, step)).to_vec();
            (pools.place(random, 0..masks, &grads), pools.place(random, masks..masks + 1, &mask))
        });
        let steps: Vec<_> = steps.collect();
        places.push((id, tensor, weights, steps));
    }
    (0..=masks).for_each(|pool| pools.guard(random, pool));
    let buffers: Vec<_> = pools.bytes.iter().map(|bytes| upload(gpu, bytes)).collect();
    let range = |(pool, range): &Place| {
        BufferRange::new(&buffers[*pool].buffer, range.start as u64, range.len() as u64)
    };

    for (id, tensor, weights, _) in &places {
        if let Some(weights) = weights {
            optimizer.bind_weights(*id, range(weights)).unwrap();
        }
        // For the master copy, and to write half a word beside a guard.
        optimizer.write_weights(*id, &weights_of(tensor)).unwrap();
    }
    submit(gpu, |encoder| {
        for step in 0..STEPS {
            for (id, tensor, _, steps) in &places {
                let (grads, mask) = &steps[step as usize];
                optimizer.bind_grads(*id, Some(range(grads))).unwrap();
                optimizer.bind_mask(*id, (tensor.shape.len() > 1).then(|| range(mask))).unwrap();
                pools.at(grads).fill(0);
            }
            optimizer.record(encoder).unwrap();
        }
    });

    Snapshot::of(&optimizer).assert_within(&Snapshot::of(&owned), seed);
    let [norm, expected] = [&optimizer, &owned].map(|of| of.report().unwrap().grad_norm.unwrap());
    assert_close(norm, expected, 1e-6);
    for (id, weights) in
        places.iter().filter_map(|(id, _, weights, _)| Some((id, weights.as_ref()?)))
    {
        pools
            .at(weights)
            .copy_from_slice(&stored(precision.params, &owned.read_weights(*id).unwrap()));
    }
    for (buffer, expected) in buffers.iter().zip(&pools.bytes) {
        assert_same(&download(gpu, buffer), expected, seed);
    }
}

#[test]
fn guard_bytes_survive_random_layouts() {
    (0..42).for_each(check_layout);
}

fn check_slices<W: Element, G: Element>(precision: Precision) {
    for seed in 0..8 {
        let [borrowed, owned] = descriptions(&mut random(seed), precision);
        let mut optimizer = CpuOptimizer::new(borrowed).unwrap();
        let mut owned = CpuOptimizer::new(owned).unwrap();
        let tensors = tensors(&optimizer);
        let mut weights: Vec<Vec<W>> = Vec::new();
        for (id, tensor) in &tensors {
            // Whole eighths, which every format holds.
            let start: Vec<_> =
                weights_of(tensor).iter().map(|x| (x * 8.0).round() / 8.0).collect();
            owned.write_weights(*id, &start).unwrap();
            if tensor.storage != Storage::Borrowed {
                optimizer.write_weights(*id, &start).unwrap();
            }
            weights.push(bytemuck::pod_collect_to_vec(&stored(W::FORMAT, &start)));
        }
        for step in 0..STEPS {
            let data = |(_, tensor): &(_, Tensor)| -> (Vec<G>, _) {
                let grads = stored(G::FORMAT, &grads_of(tensor, step));
                (bytemuck::pod_collect_to_vec(&grads), mask_of(tensor, step))
            };
            let mut data: Vec<_> = tensors.iter().map(data).collect();
            let all = tensors.iter().zip(&mut weights).zip(&mut data);
            let lent = all.map(|(((id, tensor), weights), (grads, mask))| {
                let lent = Lent::new(*id).grads(grads);
                let lent = if tensor.shape.len() > 1 { lent.mask(mask) } else { lent };
                if tensor.storage == Storage::Borrowed { lent.weights(weights) } else { lent }
            });
            let report = optimizer.step_lent(lent).unwrap();
            feed(&mut owned, step);
            owned.step().unwrap();
            assert_eq!(report, owned.report().unwrap());
            let mut grads = data.iter().flat_map(|(grads, _)| bytemuck::cast_slice::<_, u8>(grads));
            assert!(grads.all(|&byte| byte == 0), "{seed}");
        }
        for ((id, tensor), weights) in tensors.iter().zip(&weights) {
            assert_eq!(optimizer.read_state(*id).unwrap(), owned.read_state(*id).unwrap());
            let got = match tensor.storage {
                Storage::Borrowed => bytemuck::cast_slice(weights).to_vec(),
                _ => stored(W::FORMAT, &optimizer.read_weights(*id).unwrap()),
            };
            assert_same(&got, &stored(W::FORMAT, &owned.read_weights(*id).unwrap()), seed);
        }
    }
}

#[test]
fn lent_slices_equal_owned_tensors() {
    check_slices::<f32, f32>(MIXES[0]);
    check_slices::<bf16, bf16>(MIXES[1]);
    check_slices::<bf16, bf16>(MIXES[2]);
    check_slices::<f16, f16>(MIXES[3]);
    check_slices::<f32, bf16>(MIXES[4]);
    check_slices::<f16, f32>(MIXES[5]);
}

#[test]
fn a_tensor_that_is_not_lent_sits_the_step_out() {
    let mut description = Description::new(Sgd { lr: 1.0, ..Sgd::default() });
    let [a, b] = ["a", "b"]
        .map(|name| description.add_tensor(Tensor::new(name, [1]).storage(Storage::Borrowed)));
    let mut optimizer = CpuOptimizer::new(description).unwrap();
    let mut weight = [0.0_f32];
    optimizer.step_lent([Lent::new(b).weights(&mut weight).grads(&mut [1.0_f32])]).unwrap();
    assert_eq!(weight, [-1.0]);
    assert_eq!([a, b].map(|id| optimizer.read_state(id).unwrap().step), [0, 1]);
}
