//! Which loop and which instruction set take an element does not change its result.

use fearless_simd::Level;

use super::specialty::SPECIALTIES;
use crate::math::simd::tests::levels;
use crate::model::layout::Array;
use crate::*;

const LEN: usize = 1100;
const STEPS: u32 = 3;

/// Every rule in all formats that have a loop of their own.
fn groups() -> impl Iterator<Item = Group> {
    let precisions = SPECIALTIES.into_iter().flatten().map(|formats| Precision {
        params: formats.params,
        grads: formats.grads,
        state: formats.state,
        master_weights: formats.master,
        rounding: Rounding::Stochastic,
    });
    let groups = Rule::variants().into_iter().flat_map(move |rule| {
        precisions.clone().map(move |precision| Group::new(rule.with_lr(0.25)).precision(precision))
    });
    groups.filter(|group| group.rule.supports(group.precision.state))
}

fn values(seed: u32) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed.into());
    (0..LEN).map(|_| random.f32() * 2.0 - 1.0).collect()
}

fn description(group: Group, options: StepOptions) -> (Description, TensorId) {
    let mut description = Description::new(group);
    description.options = options;
    let id = description.add_tensor(Tensor::new("w", [LEN, 1]));
    (description, id)
}

fn train(optimizer: &mut Optimizer<impl Backend>, id: TensorId) {
    optimizer.write_weights(id, &values(0)).unwrap();
    for step in 1..=STEPS {
        optimizer.write_grads(id, &values(step)).unwrap();
        optimizer.step().unwrap();
    }
}

fn trained(level: Level, group: Group, options: StepOptions, mask: Option<&[u32]>) -> CpuOptimizer {
    let (description, id) = description(group, options);
    let mut optimizer = CpuOptimizer::new(description).unwrap();
    optimizer.backend.level = level;
    optimizer.write_mask(id, mask).unwrap();
    train(&mut optimizer, id);
    optimizer
}

/// The stored bytes of the weights, the state and the master copy.
fn arrays(optimizer: &CpuOptimizer) -> Vec<&[u8]> {
    let kept = Array::ALL.into_iter().filter(|&array| array != Array::Grads);
    kept.map(|array| optimizer.backend.store.array(&optimizer.run, 0, array)).collect()
}

#[test]
fn every_instruction_set_matches_the_reference() {
    let options = StepOptions { max_grad_norm: Some(10.0), ..StepOptions::default() };
    for group in groups() {
        let (description, id) = description(group, options);
        let mut reference = Reference::new(description).unwrap();
        train(&mut reference, id);
        for level in levels() {
            let comparison = compare(&trained(level, group, options, None), &reference).unwrap();
            assert!(comparison.passed(), "{level:?}, {group:?}: {comparison}");
        }
    }
}

#[test]
fn the_general_loop_gives_the_bits_of_a_special_one() {
    // No gradient reaches this limit, but only the general loop clips.
    let clipped = StepOptions { max_grad_value: Some(2.0), ..StepOptions::default() };
    for group in groups() {
        let [common, any] = [StepOptions::default(), clipped]
            .map(|options| trained(Level::new(), group, options, None));
        assert!(arrays(&common) == arrays(&any), "{group:?}");
    }
}

#[test]
fn the_guarded_loop_gives_the_bits_of_the_fast_one() {
    let mut random = fastrand::Rng::with_seed(1);
    // Runs that are listed by vector, and runs that get a tile each and start anywhere.
    let masks: [Vec<u32>; 2] = [2, 150].map(|odds| (0..LEN).map(|_| random.u32(..odds)).collect());
    let is_local = |group: &Group| {
        group.precision.state != StateFormat::Int8
            && group.rule.supports_rows()
            && !group.rule.needs_whole_tensors()
    };
    for group in groups().filter(is_local) {
        let run = |mask| trained(Level::new(), group, StepOptions::default(), mask);
        let (dense, hidden) = (run(None), run(Some(&[0; LEN])));
        for mask in &masks {
            let masked = run(Some(mask));
            for (index, got) in arrays(&masked).into_iter().enumerate() {
                let (size, sources) =
                    (got.len() / LEN, [arrays(&hidden)[index], arrays(&dense)[index]]);
                let expected = |byte: usize| sources[usize::from(mask[byte / size] != 0)][byte];
                assert!(got.iter().copied().eq((0..got.len()).map(expected)), "{group:?}");
            }
        }
    }
}

#[test]
fn tensors_that_share_a_job_get_the_bits_of_separate_ones() {
    for seed in 0..20 {
        // Lending anything gives each tensor a job of its own.
        let [shared, separate] = [false, true].map(|lends| {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut description = Description::new(NAdam::default());
            description.options.max_grad_norm = Some(1.0);
            let groups = [GroupId::default(), description.add_group(Sgd::default())];
            let mut ids = Vec::new();
            for index in 0..60 {
                let len = random.choice([0, 1, 7, 7, 16, 1023, 1024, 1024, 1025, 30_000]).unwrap();
                let tensor = Tensor::new(index.to_string(), [len]).group(groups[index / 20 % 2]);
                ids.push(description.add_tensor(tensor));
            }
            let mut optimizer = CpuOptimizer::new(description).unwrap();
            for step in 0..6 {
                for &id in &ids {
                    let len = optimizer.description().tensor(id).unwrap().elements();
                    let grads: Vec<_> = (0..len).map(|_| random.f32() - 0.5).collect();
                    optimizer.write_grads(id, &grads).unwrap();
                    optimizer.set_frozen(id, random.u32(..30) == 0).unwrap();
                }
                optimizer.set_lr_scale(ids[random.usize(..50)], 0.5).unwrap();
                if step == 3 {
                    optimizer.remove_tensors(&[ids.remove(random.usize(..50))]).unwrap();
                }
                let lent = lends.then(|| Lent::new(ids[0]));
                optimizer.step_lent(lent).unwrap();
                let jobs = super::neighbours::neighbours(&optimizer.run, &optimizer.backend.store);
                assert!(step > 0 || jobs.count() < 55);
            }
            let state = optimizer.read_state(&ids).unwrap();
            (optimizer.read_weights(&ids).unwrap(), state, optimizer.report().unwrap())
        });
        assert!(shared == separate, "seed {seed}");
    }
}
