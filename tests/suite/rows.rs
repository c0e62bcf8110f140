//! Masks, rates per column, growing and pruning.

use fusestep::*;

use crate::buffers::*;
use crate::runs::*;
use crate::support::{gpu, on_both};

/// The one call whose arguments differ between backends.
pub trait Resize {
    fn resize(&mut self, ids: &[TensorId], origins: &[u32]) -> Result<()>;
}

impl Resize for GpuOptimizer {
    fn resize(&mut self, ids: &[TensorId], origins: &[u32]) -> Result<()> {
        // Among other words, at an offset that cannot be bound.
        let padded = upload(self.gpu(), &[&[0; 67], origins, &[0]].concat());
        self.resize_rows(ids, &BufferRange::new(&padded.buffer, 4 * 67, 4 * origins.len() as u64))
    }
}

impl Resize for CpuOptimizer {
    fn resize(&mut self, ids: &[TensorId], origins: &[u32]) -> Result<()> {
        self.resize_rows(ids, origins)
    }
}

impl Resize for Reference {
    fn resize(&mut self, ids: &[TensorId], origins: &[u32]) -> Result<()> {
        self.resize_rows(ids, origins)
    }
}

const RULE: Adam = Adam {
    lr: 0.1,
    betas: (0.5, 0.75),
    eps: 1e-15,
    weight_decay: 0.0,
    amsgrad: false,
    row_moments: false,
    maximize: false,
    decoupled_weight_decay: false,
};

/// An element's weight, two moments, average and gradient.
type Element = [f32; 5];

fn elements<B: Backend>(optimizer: &Optimizer<B>, id: TensorId) -> Vec<Element> {
    let state = optimizer.read_state(id).unwrap().arrays;
    let arrays = [
        &optimizer.read_weights(id).unwrap(),
        &state["exp_avg"],
        &state["exp_avg_sq"],
        &optimizer.read_average(id).unwrap(),
        &optimizer.read_grads(id).unwrap(),
    ];
    (0..arrays[0].len()).map(|index| arrays.map(|array| array[index])).collect()
}

/// Adam with [`RULE`] and [`all_kernels`], written out without any of the library's maths.
fn model_step(old: Element, clip: f64, rate: f32, count: i32, averaged: bool) -> [f64; 5] {
    let [weight, first, second, average, grad] = old.map(f64::from);
    let first = 0.5 * first + 0.5 * grad * clip;
    let second = 0.75 * second + 0.25 * (grad * clip).powi(2);
    let root = (second / (1.0 - 0.75_f64.powi(count))).sqrt();
    let weight =
        weight - 0.1 * f64::from(rate) * first / (1.0 - 0.5_f64.powi(count)) / (root + 1e-15);
    [weight, first, second, if averaged { (average + weight) / 2.0 } else { weight }, 0.0]
}

/// Takes a step with a random mask and column rates, and holds every element to the model.
fn check_step<B: Backend>(
    optimizer: &mut Optimizer<B>,
    id: TensorId,
    count: i32,
    averaged: &[bool],
) {
    let tensor = optimizer.description().tensor(id).unwrap().clone();
    let precision = optimizer.description().group(tensor.group).unwrap().precision;
    let len = tensor.row_len() as usize;
    let random = &mut random((count, len));
    let visible = [0.1, 0.5, 0.9][count as usize % 3];
    let mask: Vec<u32> =
        averaged.iter().map(|_| u32::from(random.f32() < visible) * random.u32(1..)).collect();
    let rates: Vec<f32> = (0..len).map(|_| random.f32() * 2.0).collect();
    let mut grads = grads_of(&tensor, count as u32);
    // A hidden gradient must not be read.
    grads
        .chunks_mut(len)
        .zip(&mask)
        .filter(|(_, flag)| **flag == 0)
        .for_each(|(row, _)| row[len / 2] = f32::INFINITY);
    optimizer.write_grads(id, &grads).unwrap();
    optimizer.write_mask(id, Some(&mask)).unwrap();
    optimizer.set_column_rates(id, Some(&rates)).unwrap();

    let before = elements(optimizer, id);
    optimizer.step().unwrap();
    let shown = before.iter().enumerate().filter(|(index, _)| mask[index / len] != 0);
    let norm = shown.map(|(_, old)| f64::from(old[4]).powi(2)).sum::<f64>().sqrt();
    assert_close(optimizer.report().unwrap().grad_norm.unwrap(), norm, 1e-6);
    let weight_unit = if precision.params == Format::Bf16 { 1.0 / 128.0 } else { 0.0 };
    let state_unit = [0.0, 1.0 / 128.0, 1.0 / 7.0][precision.state as usize];
    let units = [weight_unit, state_unit, state_unit, 0.0, 0.0];
    for (index, (&old, new)) in before.iter().zip(elements(optimizer, id)).enumerate() {
        let context = (precision, len, count, index, old, new);
        if mask[index / len] == 0 {
            assert_eq!((&new[..3], new[4]), (&old[..3], 0.0), "{context:?}");
            assert!((new[3] - (old[0] + old[3]) / 2.0).abs() < 1e-6, "{context:?}");
            continue;
        }
        let clip = f64::min(1.0, 1.0 / (norm + 1e-6));
        let expected = model_step(old, clip, rates[index % len], count, averaged[index / len]);
        // An 8-bit first moment is only as exact as its block's largest ratio to the root.
        let sizes = [1.0, expected[2].sqrt(), expected[2], 1.0, 0.0];
        for slot in 0..5 {
            let allowed = (units[slot] + 4e-6) * expected[slot].abs().max(sizes[slot]);
            let gap = (f64::from(new[slot]) - expected[slot]).abs();
            assert!(gap <= allowed, "{context:?}: expected {expected:?}");
        }
    }
    assert_eq!(optimizer.read_state(id).unwrap().step, count as u32);
}

/// Resizes at random, and returns which rows have an average.
fn check_resize<B: Backend>(optimizer: &mut Optimizer<B>, id: TensorId, rows: usize) -> Vec<bool>
where
    Optimizer<B>: Resize,
{
    let tensor = optimizer.description().tensor(id).unwrap();
    let (old_rows, len) = (tensor.rows() as u32, tensor.row_len() as usize);
    let random = &mut random((rows, len));
    let origin = |_| match random.u8(..10) {
        0 => FRESH_ROW,
        1 => random.choice([old_rows, old_rows + 1, 1 << 31, u32::MAX - 1]).unwrap(),
        _ => random.u32(..old_rows.max(1)),
    };
    let origins: Vec<u32> = (0..rows).map(origin).collect();
    let (before, invalid) = (elements(optimizer, id), optimizer.report().unwrap().invalid_rows);
    optimizer.resize(&[id], &origins).unwrap();

    let fresh = vec![[0.0; 5]; len];
    let row = |&origin: &u32| before.chunks(len).nth(origin as usize).unwrap_or(&fresh);
    let expected: Vec<_> = origins.iter().flat_map(row).copied().collect();
    assert_same(&elements(optimizer, id), &expected, (len, old_rows, rows));
    let bad = origins.iter().filter(|&&origin| (old_rows..FRESH_ROW).contains(&origin)).count();
    assert_eq!(optimizer.report().unwrap().invalid_rows - invalid, bad as u32);
    origins.iter().map(|&origin| origin < old_rows).collect()
}

fn check_rows<B: Backend>(new: impl Fn(Description) -> Result<Optimizer<B>>)
where
    Optimizer<B>: Resize,
{
    for precision in PRECISIONS {
        let blocks = precision.state == StateFormat::Int8;
        for len in [1, 2, 3, 10, 48, 768].into_iter().filter(|len| !blocks || len % 32 == 0) {
            let rows = 17_001 / len;
            let options = StepOptions { max_grad_norm: Some(1.0), ..all_kernels() };
            let group = Group::new(RULE).precision(precision);
            let (description, [neighbour, id]) = describe(group, options, [&[5], &[rows, len]]);
            let mut optimizer = trained(new(description), 0);
            optimizer.set_frozen(neighbour, true).unwrap();
            let untouched = Snapshot::of_tensor(&optimizer, neighbour);
            check_step(&mut optimizer, id, 1, &vec![false; rows]);
            for (count, rows) in (2..).zip([rows * 3 / 2, rows / 3, 0, 7]) {
                let averaged = check_resize(&mut optimizer, id, rows);
                check_step(&mut optimizer, id, count, &averaged);
            }
            untouched.assert_within(&Snapshot::of(&optimizer), len);
        }
    }
}

#[test]
fn random_masks_growth_and_pruning_match_a_model_across_bindings() {
    check_rows(|description| GpuOptimizer::new(cramped_gpu(), description));
}

#[test]
fn random_masks_growth_and_pruning_match_a_model_on_the_cpu() {
    check_rows(CpuOptimizer::new);
}

fn grow_between_steps<B: Backend>(optimizer: Result<Optimizer<B>>, ids: &[TensorId]) -> Optimizer<B>
where
    Optimizer<B>: Resize,
{
    let mut optimizer = trained(optimizer, 3);
    let origins: Vec<u32> =
        (0..150).map(|row| if row % 5 == 0 { FRESH_ROW } else { row % 90 }).collect();
    optimizer.resize(ids, &origins).unwrap();
    for step in 3..6 {
        feed(&mut optimizer, step);
        optimizer.step().unwrap();
    }
    optimizer
}

on_both! {
    fn tensors_of_different_rules_grow_together(new) {
        let amsgrad = AdamW { lr: 0.05, amsgrad: true, ..AdamW::default() };
        let (mut description, [first]) = describe(amsgrad, all_kernels(), [&[100, 3]]);
        let adagrad = Group::new(Adagrad { initial_accumulator_value: 0.5, ..Adagrad::default() });
        let mut ids = vec![first];
        for precision in [F32, Precision::BF16] {
            let group = description.add_group(adagrad.precision(precision));
            ids.push(description.add_tensor(Tensor::new(precision.to_string(), [100, 3]).group(group)));
        }
        let reference = grow_between_steps(Reference::new(description.clone()), &ids);
        assert_matches(&grow_between_steps(new(description), &ids), &reference);
    }

    fn state_follows_a_borrowed_tensor_and_bad_origins_are_reported(new) {
        for rule in [Rule::from(Momentum::default()), Sgd::default().into()] {
            let mut description = Description::new(rule);
            let id = description.add_tensor(Tensor::new("w", [2, 1]).storage(Storage::Borrowed));
            let mut optimizer = new(description).unwrap();
            let state = |values: &[f32]| {
                let names = rule.state_names().into_iter();
                State { step: 5, arrays: names.map(|name| (name.into(), values.to_vec())).collect() }
            };
            optimizer.write_state(id, &state(&[1.0, 2.0])).unwrap();
            optimizer.resize(&[id], &[1, 2, FRESH_ROW, 0]).unwrap();
            assert_eq!(optimizer.read_state(id).unwrap(), state(&[2.0, 0.0, 0.0, 1.0]));
            assert_eq!(optimizer.report().unwrap().invalid_rows, 1, "{rule:?}");
        }
    }

    fn resizing_again_and_again_frees_the_old_rows(new) {
        let (description, ids) = describe(RULE, StepOptions::default(), [&[5000], &[5000], &[5000]]);
        let mut optimizer = new(description).unwrap();
        let (start, origins) = (optimizer.held_bytes(), Vec::from_iter(0..5000));
        for id in ids.iter().cycle().take(12) {
            optimizer.resize(&[*id], &origins).unwrap();
        }
        assert!(optimizer.held_bytes() < start * 3 / 2);
    }
}

#[test]
fn one_mask_that_a_kernel_wrote_serves_several_tensors() {
    const CULL: &str = "
        @group(0) @binding(0) var<storage, read_write> visible: array<u32>;
        @compute @workgroup_size(4) fn main(@builtin(local_invocation_index) row: u32) {
            visible[row] = row % 2u;
        }";
    let rule = Sgd { lr: 1.0, ..Sgd::default() };
    let (description, [narrow, wide]) = describe(rule, StepOptions::default(), [&[4, 1], &[4, 3]]);
    let mut optimizer = GpuOptimizer::new(gpu(), description).unwrap();
    let mask = upload(gpu(), &[1_u32; 4]);
    for (id, len) in [(narrow, 4), (wide, 12)] {
        optimizer.write_grads(id, &vec![-1.0; len]).unwrap();
        optimizer.bind_mask(id, Some(mask.clone())).unwrap();
    }
    submit(gpu(), |encoder| {
        optimizer.record(encoder).unwrap();
        run_kernel(gpu(), encoder, CULL, &[&mask]);
        optimizer.record(encoder).unwrap();
    });
    assert_eq!(optimizer.read_weights(narrow).unwrap(), [1.0, 2.0, 1.0, 2.0]);
    assert_eq!(optimizer.read_weights(wide).unwrap(), [[1.0; 3], [2.0; 3]].concat().repeat(2));
}

#[test]
fn growing_may_pass_65535_workgroups() {
    let mut description = Description::new(Sgd::default());
    let id = description.add_tensor(Tensor::new("w", [2, 4096]).storage(Storage::BorrowedGrads));
    let mut optimizer = trained(GpuOptimizer::new(gpu(), description), 0);
    let old = optimizer.read_weights(id).unwrap();
    optimizer.resize(&[id], &[1, 0].repeat(2050)).unwrap();
    for (row, values) in optimizer.read_weights(id).unwrap().chunks(4096).enumerate() {
        assert!(values == &old[(1 - row % 2) * 4096..][..4096], "row {row}");
    }
}

#[cfg(target_os = "linux")]
on_both! {
    fn a_tensor_that_cannot_grow_stays_whole(new) {
        if crate::faults::in_own_process("ulimit -v 67108864") {
            let (description, [id]) = describe(AdamW::default(), all_kernels(), [&[2, 1 << 15]]);
            let mut optimizer = trained(new(description.clone()), 1);
            let grown = optimizer.resize(&[id], &vec![0; 130_000]);
            assert!(matches!(grown, Err(Error::OutOfMemory { .. })), "{grown:?}");
            feed(&mut optimizer, 1);
            optimizer.step().unwrap();
            Snapshot::of(&optimizer).assert_within(&Snapshot::of(&trained(new(description), 2)), ());
        }
    }
}

on_both! {
    // With a mask, their averages missed the hidden steps, and Rprop's late rows ignored the schedule.
    fn rules_that_need_every_step_refuse_masks_and_resizing(new) {
        for name in ["asgd", "rprop", "schedule_free_adamw"] {
            let (description, [id]) = describe(Rule::named(name).unwrap(), StepOptions::default(), [&[2, 3]]);
            let mut optimizer = new(description).unwrap();
            for result in [optimizer.write_mask(id, Some(&[1, 0])), optimizer.resize(&[id], &[0])] {
                let message = result.unwrap_err().to_string();
                assert!(message.contains(name) && message.contains("mask or resize"), "{message}");
            }
        }
    }
}
