//! A step behaves inside someone else's wgpu program.

use fusestep::*;

use crate::buffers::*;
use crate::runs::*;
use crate::support::gpu;

const PLAIN: Sgd = Sgd {
    lr: 1.0,
    momentum: 0.0,
    dampening: 0.0,
    weight_decay: 0.0,
    nesterov: false,
    maximize: false,
};

#[test]
fn a_thousand_rates_in_one_submit_are_each_right() {
    let (description, [id]) = describe(PLAIN, StepOptions::default(), [&[1]]);
    let mut optimizer = GpuOptimizer::new(gpu(), description).unwrap();
    optimizer.write_grads(id, &[-1.0]).unwrap();
    let (weight, log) =
        (optimizer.weight_ranges(id).unwrap().remove(0), upload(gpu(), &[0_f32; 1000]));
    submit(gpu(), |encoder| {
        for step in 0..1000_u32 {
            optimizer.set_lr(GroupId::default(), (step + 1).into()).unwrap();
            optimizer.record(encoder).unwrap();
            copy(encoder, &weight, &BufferRange::new(&log.buffer, 4 * u64::from(step), 4));
        }
    });
    let sums: Vec<f32> = (1..=1000).map(|n| (n * (n + 1) / 2) as f32).collect();
    assert_same(&download(gpu(), &log), &sums, "weights after each step");
}

#[test]
fn each_recorded_step_keeps_its_own_ranges_masks_and_column_rates() {
    let mut description = Description::new(PLAIN);
    let id = description.add_tensor(Tensor::new("w", [2, 3]).storage(Storage::BorrowedGrads));
    let mut optimizer = GpuOptimizer::new(gpu(), description).unwrap();
    let grads = upload(gpu(), &[[-1.0_f32; 6], [-10.0; 6]]);
    submit(gpu(), |encoder| {
        for (offset, mask, rates) in [(0, [1, 0], [1.0, 2.0, 3.0]), (24, [0, 1], [6.0, 5.0, 4.0])] {
            optimizer.bind_grads(id, Some(BufferRange::new(&grads.buffer, offset, 24))).unwrap();
            optimizer.write_mask(id, Some(&mask)).unwrap();
            optimizer.set_column_rates(id, Some(&rates)).unwrap();
            optimizer.record(encoder).unwrap();
        }
        optimizer.bind_grads(id, None).unwrap();
        optimizer.record(encoder).unwrap();
    });
    assert_eq!(optimizer.read_weights(id).unwrap(), [1.0, 2.0, 3.0, 60.0, 50.0, 40.0]);
    assert_eq!(optimizer.read_state(id).unwrap().step, 2);
}

#[test]
fn a_dropped_encoder_changes_nothing() {
    let options = StepOptions {
        loss_scale: Some(LossScale::Dynamic(DynamicScale {
            growth_interval: 2,
            ..Default::default()
        })),
        schedule: Schedule { warmup_steps: 9, ..Schedule::default() },
        ..all_kernels()
    };
    let (description, _) = describe(AdamW::default(), options, [&[9], &[7, 3]]);
    let mut optimizer = trained(GpuOptimizer::new(gpu(), description.clone()), 0);
    for step in 0..3 {
        feed(&mut optimizer, step);
        let mut dropped = gpu().device().create_command_encoder(&Default::default());
        optimizer.record(&mut dropped).unwrap();
        drop(dropped);
        optimizer.step().unwrap();
    }
    let undisturbed = trained(GpuOptimizer::new(gpu(), description), 3);
    Snapshot::of(&optimizer).assert_within(&Snapshot::of(&undisturbed), ());
    assert_eq!(optimizer.report().unwrap(), undisturbed.report().unwrap());
}

#[test]
fn a_pending_report_never_waits_and_tells_of_its_own_step() {
    let (description, [id]) = describe(PLAIN, all_kernels(), [&[2]]);
    let mut optimizer = GpuOptimizer::new(gpu(), description).unwrap();
    optimizer.write_grads(id, &[3.0, 4.0]).unwrap();
    let pending = submit(gpu(), |encoder| {
        [(); 2].map(|()| {
            optimizer.record(encoder).unwrap();
            let mut pending = optimizer.record_report(encoder).unwrap();
            assert_eq!(pending.try_read().unwrap(), None);
            pending
        })
    });
    let seen = pending.map(|mut pending| {
        let report = std::iter::repeat_with(|| pending.try_read().unwrap()).flatten().next();
        assert_eq!(pending.try_read().unwrap(), report);
        report.map(|report| (report.applied_steps, report.grad_norm.unwrap().round()))
    });
    assert_eq!(seen, [Some((1, 5.0)), Some((2, 0.0))]);

    let mut dropped = gpu().device().create_command_encoder(&Default::default());
    let mut pending = optimizer.record_report(&mut dropped).unwrap();
    drop(dropped);
    assert!(pending.try_read().unwrap_err().to_string().contains("dropped"));
}

#[test]
fn a_backward_pass_binds_the_loss_scale_and_owned_gradients() {
    const BACKWARD: &str = "
        @group(0) @binding(0) var<uniform> scale: f32;
        @group(0) @binding(1) var<storage, read_write> grads: array<f32>;
        @compute @workgroup_size(3) fn main(@builtin(local_invocation_index) i: u32) {
            grads[i] = -f32(i) * scale;
        }";
    let dynamic = DynamicScale { init_scale: 4.0, growth_interval: 1, ..Default::default() };
    let options = StepOptions { loss_scale: Some(LossScale::Dynamic(dynamic)), ..all_kernels() };
    let (description, [_, id]) = describe(PLAIN, options, [&[5], &[3]]);
    let mut optimizer = GpuOptimizer::new(gpu(), description).unwrap();
    let (scale, grads) = (optimizer.loss_scale_range(), optimizer.grad_ranges(id).unwrap());
    submit(gpu(), |encoder| {
        for _ in 0..3 {
            run_kernel(gpu(), encoder, BACKWARD, &[&scale, &grads[0]]);
            optimizer.record(encoder).unwrap();
        }
    });
    assert_eq!(optimizer.read_weights(id).unwrap(), [0.0, 3.0, 6.0]);
    assert_eq!(download::<f32>(gpu(), &scale), [32.0]);
}

#[test]
fn owned_ranges_are_aligned_and_hold_their_tensor_in_order() {
    let gpu = cramped_gpu();
    let group = Group::new(AdamW::default()).precision(Precision::BF16);
    let options = StepOptions { zero_grads: false, ..all_kernels() };
    let (description, ids) = describe(group, options, [&[3], &[0], &[20_001], &[5]]);
    let optimizer = trained(GpuOptimizer::new(gpu, description), 2);
    for id in ids {
        for (ranges, format, values) in [
            (optimizer.weight_ranges(id), Format::Bf16, optimizer.read_weights(id)),
            (optimizer.grad_ranges(id), Format::Bf16, optimizer.read_grads(id)),
            (optimizer.average_ranges(id), Format::F32, optimizer.read_average(id)),
        ] {
            let (ranges, mut expected) = (ranges.unwrap(), stored(format, &values.unwrap()));
            expected.resize(expected.len().next_multiple_of(4), 0);
            assert!(
                ranges.iter().all(|range| range.offset % 256 == 0 && range.size <= SMALL_BINDING)
            );
            let bytes: Vec<u8> = ranges.iter().flat_map(|range| download(gpu, range)).collect();
            assert_same(&bytes, &expected, id);
        }
    }
}

#[test]
fn ranges_that_share_buffers_share_dispatches() {
    let mut description = Description::new(PLAIN);
    let add = |index: u64| {
        description.add_tensor(Tensor::new(index.to_string(), [3]).storage(Storage::Borrowed))
    };
    let ids: Vec<_> = (0..1000).map(add).collect();
    let mut optimizer = GpuOptimizer::new(gpu(), description).unwrap();
    let grads: Vec<f32> = (0..3000).map(|index| -index as f32).collect();
    let pools = [upload(gpu(), &[0_f32; 3000]), upload(gpu(), &grads)];
    let slot = |pool: usize, index: u64| BufferRange::new(&pools[pool].buffer, 12 * index, 12);
    for reversed in [false, true] {
        for (index, &id) in (0..).zip(&ids) {
            optimizer.bind_weights(id, slot(0, index)).unwrap();
            optimizer
                .bind_grads(id, Some(slot(1, if reversed { 999 - index } else { index })))
                .unwrap();
        }
        assert_eq!(optimizer.dispatches().unwrap(), 3);
        optimizer.step().unwrap();
    }
    assert_same(&download(gpu(), &pools[0]), &[2997_f32, 2999.0, 3001.0].repeat(1000), "weights");
}
