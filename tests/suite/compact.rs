//! Narrow formats lose no small update, and never make a step blow up.

use fusestep::*;

use crate::runs::*;
use crate::support::on_both;

fn one_tensor(rule: impl Into<Rule>, precision: Precision, len: usize) -> (Description, TensorId) {
    let group = Group::new(rule).precision(precision);
    let (description, [id]) = describe(group, StepOptions::default(), [&[len]]);
    (description, id)
}

/// The weights after `steps` steps, which all start at `weight` and have the gradient `grad`.
fn constant_run<B: Backend>(
    optimizer: Result<Optimizer<B>>,
    weight: f32,
    grad: f32,
    steps: u32,
) -> Vec<Vec<f32>> {
    let mut optimizer = optimizer.unwrap();
    let tensors = tensors(&optimizer);
    for (id, tensor) in &tensors {
        optimizer.write_weights(*id, &vec![weight; tensor.elements() as usize]).unwrap();
        optimizer.write_grads(*id, &vec![grad; tensor.elements() as usize]).unwrap();
    }
    (0..steps).for_each(|_| optimizer.step().unwrap());
    tensors.iter().map(|(id, _)| optimizer.read_weights(*id).unwrap()).collect()
}

fn plain() -> Sgd {
    Sgd { lr: 1.0, ..Sgd::default() }
}

/// The longest step that exact Adam can take as step number `count`, over its rate.
fn adam_bound((beta1, beta2): (f64, f64), count: i32) -> f64 {
    let terms: f64 = (0..count).map(|age| (beta1 * beta1 / beta2).powi(age)).sum();
    let corrections = (1.0 - beta2.powi(count)).sqrt() / (1.0 - beta1.powi(count));
    (1.0 - beta1) / (1.0 - beta2).sqrt() * terms.sqrt() * corrections
}

on_both! {
    fn weight_decay_below_the_last_place_adds_up(new) {
        let rule = AdamW { lr: 1e-2, weight_decay: 1e-2, ..AdamW::default() };
        let master = Precision { master_weights: true, ..Precision::BF16 };
        let nearest = Precision { rounding: Rounding::Nearest, ..Precision::BF16 };
        for (precision, expected, error) in
            [(Precision::BF16, 0.9048, 1.5e-3), (master, 0.904_833, 1e-5), (nearest, 1.0, 0.0)]
        {
            let weights = constant_run(new(one_tensor(rule, precision, 4096).0), 1.0, 0.0, 1000);
            assert_close(mean(&weights[0]), expected, error);
        }
    }

    fn written_8_bit_state_is_rounded_to_nearest(new) {
        let (description, id) = one_tensor(Momentum::default(), Precision::COMPACT, 1 << 14);
        let values: Vec<_> = uniform("moments", 1 << 14).iter().map(|value| value.abs()).collect();
        let mut optimizer = new(description).unwrap();
        let arrays = [("momentum_buffer".into(), values.clone())].into();
        optimizer.write_state(id, &State { step: 1, arrays }).unwrap();
        assert_close(mean(&optimizer.read_state(id).unwrap().arrays["momentum_buffer"]), mean(&values), 1e-3);
    }

    fn rounding_is_unbiased(new) {
        const LEN: usize = 1 << 16;
        let f16_tiny = 2_f32.powi(-24);
        for (params, start, unit) in
            [(Format::Bf16, 1.0, 2_f32.powi(-7)), (Format::F16, -1.0, -2_f32.powi(-10)), (Format::F16, f16_tiny, f16_tiny)]
        {
            for share in [0.01, 0.3, 0.75] {
                let (description, _) = one_tensor(plain(), Precision { params, ..F32 }, LEN);
                let weights = constant_run(new(description), start, -share * unit, 1).remove(0);
                assert!(weights.iter().all(|&weight| weight == start || weight == start + unit));
                let up = (mean(&weights) - f64::from(start)) / f64::from(unit);
                let deviation = f64::from(share * (1.0 - share) / LEN as f32).sqrt();
                assert!((up - f64::from(share)).abs() < 4.0 * deviation, "{params}: {up} for {share}");
            }
        }
    }

    fn noise_is_independent_between_seeds_tensors_steps_and_neighbours(new) {
        // Half a unit in the last place, so that each step is the toss of a coin.
        let run = |seed, steps| {
            let group = Group::new(plain()).precision(Precision { params: Format::Bf16, ..F32 });
            let options = StepOptions { seed, ..StepOptions::default() };
            constant_run(new(describe(group, options, [&[4096], &[4096]]).0), 1.0, -2_f32.powi(-8), steps)
        };
        let assert_unrelated = |a: &[f32], b: &[f32]| {
            let same = a.iter().zip(b).filter(|(a, b)| a == b).count();
            assert_close(same as f64 / b.len() as f64, 0.5, 0.1);
        };
        let first = run(0, 1);
        assert_eq!(first, run(0, 1));
        assert_unrelated(&first[0], &first[1]);
        assert_unrelated(&first[0], &run(1, 1)[0]);
        assert_unrelated(&first[0], &run(0, 2)[0]);
        for distance in [1, 2, 3, 4, 32] {
            assert_unrelated(&first[0], &first[0][distance..]);
        }
    }

    fn an_f16_weight_saturates(new) {
        let f16 = Precision { params: Format::F16, ..F32 };
        for precision in [f16, Precision { master_weights: true, ..f16 }, Precision { rounding: Rounding::Nearest, ..f16 }] {
            for grad in [-31.0, -1e6, f32::MAX] {
                let (description, _) = one_tensor(plain(), precision, 64);
                let weights = constant_run(new(description), 65504.0, grad, 2).remove(0);
                // With a master copy, that is what is read.
                let saturated = |weight: &f32| weight.abs() == 65504.0;
                assert!(weights.iter().all(saturated), "{precision}: {weights:?}");
            }
        }
    }

    fn a_second_moment_decays_beside_a_large_neighbour(new) {
        for state in [StateFormat::Bf16, StateFormat::Int8] {
            let (description, id) = one_tensor(Adam::default(), Precision { state, ..F32 }, 4096);
            let mut optimizer = new(description).unwrap();
            let by_block = |first: f32, rest: f32| -> Vec<f32> {
                (0..4096).map(|index| if index % 32 == 0 { first } else { rest }).collect()
            };
            let mut start = optimizer.read_state(id).unwrap();
            start.arrays.insert("exp_avg_sq".into(), by_block(1e4, 1.0));
            optimizer.write_state(id, &start).unwrap();
            optimizer.write_grads(id, &by_block(100.0, 0.0)).unwrap();
            (0..1000).for_each(|_| optimizer.step().unwrap());
            let squares = &optimizer.read_state(id).unwrap().arrays["exp_avg_sq"];
            let (large, small): (Vec<f32>, Vec<f32>) = squares.iter().partition(|&&square| square > 100.0);
            assert_close(mean(&small), 0.368, 0.04);
            assert_close(mean(&large), 1e4, 0.1);
        }
    }

    fn no_step_is_longer_than_exact_adam_allows(new) {
        for (seed, betas) in [(0.9, 0.999), (0.9, 0.95), (0.5, 0.9)].into_iter().enumerate() {
            let rule = Adam { lr: 1.0, betas, eps: 1e-30, ..Adam::default() };
            let (description, id) = one_tensor(rule, Precision { state: StateFormat::Int8, ..F32 }, 1024);
            let mut optimizer = new(description).unwrap();
            let random = &mut random(seed);
            let sizes: Vec<f32> = (0..1024).map(|_| random.f32() * 30.0 - 15.0).collect();
            for count in 1..=100 {
                let grad = |index: usize| match index % 8 {
                    0 => 0.0,
                    1 => 10_f32.powf(random.f32() * 30.0 - 15.0),
                    2 => 10_f32.powf(sizes[index]) * f32::from(random.u8(..10) == 0),
                    // The growth that takes Adam to its bound.
                    3 => (10_f32.powf(sizes[index]) * ((betas.1 / betas.0) as f32).powi(count)).min(1e15),
                    _ => 10_f32.powf(sizes[index]) * (random.f32() - 0.3),
                };
                optimizer.write_grads(id, &(0..1024).map(grad).collect::<Vec<_>>()).unwrap();
                optimizer.write_weights(id, &[0.0; 1024]).unwrap();
                optimizer.step().unwrap();
                for (index, step) in optimizer.read_weights(id).unwrap().into_iter().enumerate() {
                    // A block's peak is rounded up in its thirteenth digit, in each step.
                    let bound = if index % 8 == 0 { 0.0 } else { adam_bound(betas, count) * 1.005 };
                    assert!(f64::from(step.abs()) <= bound, "{betas:?}, step {count}, [{index}]: {step} > {bound}");
                }
            }
        }
    }

    fn lion_moves_small_elements_beside_a_far_larger_gradient(new) {
        // The drift is faint, so a step has the right sign only as often as the momentum remembers it.
        let travel = |state, larger: f32| {
            let (description, id) = one_tensor(Lion::default(), Precision { state, ..F32 }, 1024);
            let (mut optimizer, random) = (new(description).unwrap(), &mut random(1));
            for _ in 0..400 {
                let grad = |index| (random.f32() - 0.45) * if index % 32 == 0 { larger } else { 1.0 };
                optimizer.write_grads(id, &(0..1024).map(grad).collect::<Vec<_>>()).unwrap();
                optimizer.step().unwrap();
            }
            let weights = optimizer.read_weights(id).unwrap();
            weights.chunks(32).map(|block| mean(&block[1..])).sum::<f64>()
        };
        let exact = travel(StateFormat::F32, 1.0);
        for larger in [1.0, 1e4, 5e4] {
            let share = travel(StateFormat::Int8, larger) / exact;
            assert!((0.9..1.05).contains(&share), "{share} beside {larger}");
        }
    }

    fn state_stays_f32_unless_asked(new) {
        let precision = Precision { params: Format::Bf16, ..Precision::default() };
        let (description, id) = one_tensor(Momentum { beta: 0.0, ..Momentum::default() }, precision, 1);
        let mut optimizer = new(description).unwrap();
        optimizer.write_grads(id, &[1.000_001]).unwrap();
        optimizer.step().unwrap();
        assert_eq!(optimizer.read_state(id).unwrap().arrays["momentum_buffer"], [1.000_001]);
    }
}

#[test]
fn the_kernel_rounds_the_master_copy_and_follows_an_overwritten_weight() {
    use crate::buffers::{download, upload};
    use half::bf16;

    let precision = Precision { params: Format::Bf16, master_weights: true, ..F32 };
    let mut description = Description::new(Group::new(plain()).precision(precision));
    let id = description.add_tensor(Tensor::new("w", [2]).storage(Storage::Borrowed));
    let gpu = crate::support::gpu();
    let mut on_gpu = GpuOptimizer::new(gpu, description.clone()).unwrap();
    let mut on_cpu = CpuOptimizer::new(description).unwrap();
    let (mut weights, mut grads) = ([bf16::ONE; 2], [-0.003_f32; 2]);
    on_gpu.bind_grads(id, Some(upload(gpu, &grads))).unwrap();
    for expected in [[1.0, 1.0], [1.007_812_5, 2.0], [1.007_812_5, 2.0], [1.015_625, 2.0]] {
        let lent = upload(gpu, &weights);
        on_gpu.bind_weights(id, lent.clone()).unwrap();
        on_gpu.step().unwrap();
        on_cpu.step_lent([Lent::new(id).weights(&mut weights).grads(&mut grads)]).unwrap();
        assert_eq!(download::<bf16>(gpu, &lent), weights);
        assert_eq!(weights[0].to_f32(), expected[0]);
        assert!((weights[1].to_f32() - expected[1]).abs() < 0.02);
        weights[1] = bf16::from_f32(2.0);
    }
}

#[test]
fn a_weight_that_is_not_finite_stays_and_leaves_its_block_alone() {
    use crate::buffers::{download, upload};

    let group =
        Group::new(Adam::default()).precision(Precision { state: StateFormat::Int8, ..F32 });
    let mut description = Description::new(group);
    let id = description.add_tensor(Tensor::new("w", [32]).storage(Storage::Borrowed));
    let gpu = crate::support::gpu();
    let mut on_gpu = GpuOptimizer::new(gpu, description.clone()).unwrap();
    let mut on_cpu = CpuOptimizer::new(description).unwrap();
    let (mut weights, mut grads) = ([1.0_f32; 32], [1.0_f32; 32]);
    (weights[3], weights[20]) = (f32::NAN, f32::INFINITY);
    let lent = upload(gpu, &weights);
    on_gpu.bind_weights(id, lent.clone()).unwrap();
    on_gpu.bind_grads(id, Some(upload(gpu, &grads))).unwrap();
    for _ in 0..100 {
        on_gpu.step().unwrap();
        on_cpu.step_lent([Lent::new(id).weights(&mut weights).grads(&mut grads)]).unwrap();
    }
    for mut weights in [download::<f32>(gpu, &lent), weights.to_vec()] {
        assert!(weights.remove(20) == f32::INFINITY && weights.remove(3).is_nan());
        // Exact Adam takes 100 steps of 0.001.
        assert!(weights.iter().all(|weight| (weight - 0.9).abs() < 0.02), "{weights:?}");
    }
}

#[test]
fn the_main_rules_take_every_state_format() {
    let heavy = Sgd { momentum: 0.9, ..Sgd::default() }.into();
    let named = ["momentum", "adam", "adamw", "lion"].map(|name| Rule::named(name).unwrap());
    assert!(named.iter().chain([&heavy]).all(|rule| rule.supports(StateFormat::Int8)));
}

/// The CPU path has a loop of its own for some mixes, and one for all others.
#[test]
fn every_mix_of_formats_matches_the_reference_on_the_cpu() {
    let formats = [Format::F32, Format::Bf16, Format::F16];
    let states = [StateFormat::F32, StateFormat::Bf16, StateFormat::Int8];
    let pairs = formats.into_iter().flat_map(|params| formats.map(|grads| (params, grads)));
    let mixes = pairs
        .flat_map(|(params, grads)| states.map(|state| Precision { params, grads, state, ..F32 }));
    let stores = |mix| {
        [
            mix,
            Precision { master_weights: true, ..mix },
            Precision { rounding: Rounding::Nearest, ..mix },
        ]
    };
    // Steps this long stand out from the weights' noise.
    let rules =
        [Rule::from(AdamW::default()).with_lr(0.5), Rule::from(Momentum::default()).with_lr(4.0)];
    for precision in mixes.flat_map(stores) {
        for (rule, options) in rules
            .into_iter()
            .flat_map(|rule| [(rule, StepOptions::default()), (rule, all_kernels())])
        {
            let group = Group::new(rule).precision(precision);
            let (description, _) = describe(group, options, [&[1061], &[9, 32], &[3]]);
            let reference = trained(Reference::new(description.clone()), 4);
            let comparison =
                compare(&trained(CpuOptimizer::new(description), 4), &reference).unwrap();
            assert!(comparison.passed(), "{group:?}: {comparison}");
        }
    }
}
