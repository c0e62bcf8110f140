//! Tensors come, go, thaw and are watched. `sequences` tries all of this in random orders.

use fusestep::*;

use crate::buffers::*;
use crate::errors::refused;
use crate::rows::Resize;
use crate::runs::*;
use crate::support::{gpu, on_both};

const MIB: u64 = 1 << 20;

/// `needed` is what the live tensors take in a new optimizer.
#[track_caller]
fn assert_lean<B: Backend>(optimizer: &Optimizer<B>, needed: u64) {
    let held = optimizer.held_bytes();
    assert!((needed..=needed + needed / 10 + MIB).contains(&held), "{held} bytes for {needed}");
}

fn saved<B: Backend>(optimizer: &Optimizer<B>) -> Vec<u8> {
    let mut bytes = Vec::new();
    optimizer.save_to(&mut bytes, Weights::None).unwrap();
    bytes
}

on_both! {
    fn a_tensor_that_never_trained_holds_no_state(new) {
        let (description, [body, _]) = describe(AdamW::default(), StepOptions::default(), [&[1 << 21], &[1000]]);
        let mut optimizer = new(description.clone()).unwrap();
        optimizer.set_frozen(body, true).unwrap();
        optimizer.step().unwrap();
        assert_lean(&optimizer, 16 * MIB);
        let early = saved(&optimizer);
        assert!(early.len() < 10_000);

        optimizer.set_frozen(body, false).unwrap();
        optimizer.step().unwrap();
        assert_lean(&optimizer, 32 * MIB);
        assert_eq!(optimizer.read_state(body).unwrap().step, 1);
        let how = LoadOptions { weights: Weights::None, ..LoadOptions::default() };
        optimizer.load_from(&Checkpoint::from_bytes(&early).unwrap(), how).unwrap();
        assert_lean(&optimizer, 16 * MIB);
        assert_eq!(optimizer.read_state(body).unwrap().step, 0);
    }

    fn memory_comes_back_beside_a_small_tensor(new) {
        let (description, [rows, _]) = describe(AdamW::default(), StepOptions::default(), [&[100_000, 16], &[3]]);
        let mut optimizer = trained(new(description), 1);
        optimizer.resize(&[rows], &(0..100_000).collect::<Vec<_>>()).unwrap();
        assert_lean(&optimizer, 16 * 1_600_000);
        optimizer.resize(&[rows], &(0..1000).collect::<Vec<_>>()).unwrap();
        assert_lean(&optimizer, 16 * 16_000);
    }

    fn tensors_that_come_and_go_one_by_one_waste_little_and_disturb_nothing(new) {
        let (description, [first]) = describe(AdamW::default(), all_kernels(), [&[1000]]);
        let mut optimizer = trained(new(description), 2);
        optimizer.set_frozen(first, true).unwrap();
        let (mut ids, mut random) = (Vec::new(), random("come and go"));
        for index in 0..60 {
            ids.push(optimizer.add_tensor(Tensor::new(format!("late{index}"), [20_000])).unwrap());
            if index % 7 == 0 {
                optimizer.step().unwrap();
            }
        }
        feed(&mut optimizer, 2);
        optimizer.step().unwrap();
        let before = Snapshot::of(&optimizer);
        random.shuffle(&mut ids);
        while let Some(id) = ids.pop() {
            optimizer.remove_tensors(&[id]).unwrap();
            assert_lean(&optimizer, 20 * 20_000 * ids.len() as u64);
            if ids.len() % 20 == 0 {
                Snapshot::of(&optimizer).assert_within(&before, ids.len());
            }
        }
    }

    fn an_id_is_refused_once_its_tensor_is_gone_or_in_another_model(new) {
        let (description, [a, b]) = describe(Sgd::default(), StepOptions::default(), [&[2], &[2, 3]]);
        let mut optimizer = new(description.clone()).unwrap();
        optimizer.remove_tensors(&[a]).unwrap();
        refused!(optimizer.write_weights(a, &[0.0; 2]), UnknownId, "removed");
        refused!(optimizer.remove_tensors(&[b, a]), UnknownId);
        assert_eq!((optimizer.find("t0"), optimizer.find("t1")), (None, Some(b)));
        new(description).unwrap().write_weights(b, &[0.0; 6]).unwrap();
        let (other, _) = describe(Sgd::default(), StepOptions::default(), [&[2], &[3, 2]]);
        refused!(new(other).unwrap().write_weights(b, &[0.0; 6]), UnknownId, "another model");
    }

    fn renamed_tensors_keep_their_contents_and_resume_under_the_new_names(new) {
        let group = Group::new(AdamW::default()).precision(Precision::BF16);
        let (description, [a, b]) = describe(group, all_kernels(), [&[100], &[300]]);
        let mut optimizer = trained(new(description), 2);
        let before = optimizer.read_state(&[a, b]).unwrap();
        refused!(optimizer.rename_tensors(&[(a, "t1")]), DuplicateTensor, "t1");
        refused!(optimizer.rename_tensors(&[(a, "x"), (a, "y")]), DuplicateTensor, "t0");
        let renamed = optimizer.rename_tensors(&[(a, "t1"), (b, "other")]).unwrap();
        assert_eq!(optimizer.read_state(&renamed).unwrap(), before);
        refused!(optimizer.read_state(a), UnknownId);

        let (mut resumed, mut bytes) = (new(optimizer.description().clone()).unwrap(), Vec::new());
        optimizer.save_to(&mut bytes, Weights::Owned).unwrap();
        resumed.load_from(&Checkpoint::from_bytes(bytes).unwrap(), LoadOptions::default()).unwrap();
        for optimizer in [&mut optimizer, &mut resumed] {
            feed(optimizer, 2);
            optimizer.step().unwrap();
        }
        Snapshot::of(&resumed).assert_within(&Snapshot::of(&optimizer), "resumed");
    }

    fn statistics_give_each_norm_and_the_global_one_without_skipping(new) {
        let options = StepOptions { statistics: true, grad_scale: 0.5, ..StepOptions::default() };
        let (description, [a, b, frozen]) = describe(Sgd { lr: 2.0, ..Sgd::default() }, options, [&[2], &[90_000], &[1]]);
        let mut optimizer = new(description).unwrap();
        optimizer.write_weights(a, &[11.0, 20.0]).unwrap();
        optimizer.write_grads(a, &[6.0, 8.0]).unwrap();
        optimizer.write_grads(b, &[0.08; 90_000]).unwrap();
        optimizer.write_grads(frozen, &[1.0]).unwrap();
        optimizer.set_frozen(frozen, true).unwrap();
        optimizer.step().unwrap();
        let statistics = optimizer.statistics().unwrap();
        for (id, expected) in [(a, [5.0, 13.0, 10.0]), (b, [12.0, 24.0, 24.0])] {
            let Norms { grad, weight, update, .. } = statistics.get(id).unwrap();
            [grad, weight, update].into_iter().zip(expected).for_each(|(got, norm)| assert_close(got, norm, 1e-4));
        }
        assert_eq!(statistics.get(frozen), None);
        assert_close(optimizer.report().unwrap().grad_norm.unwrap(), 13.0, 1e-4);

        optimizer.write_grads(a, &[6.0, f32::NAN]).unwrap();
        optimizer.step().unwrap();
        assert_eq!((optimizer.report().unwrap().applied_steps, optimizer.statistics().unwrap().get(a).unwrap().grad), (2, 3.0));
        optimizer.set_options(StepOptions::default()).unwrap();
        optimizer.step().unwrap();
        assert!(optimizer.statistics().unwrap().is_empty());
    }

    fn borrowed_gradients_that_never_came_fail_the_step(new) {
        let mut description = Description::new(Sgd::default());
        let id = description.add_tensor(Tensor::new("w", [2]).storage(Storage::BorrowedGrads));
        let mut optimizer = new(description).unwrap();
        refused!(optimizer.step(), InvalidTensor, "\"w\"", "freeze");
        assert_eq!(optimizer.report().unwrap().applied_steps, 0);
        optimizer.set_frozen(id, true).unwrap();
        optimizer.step().unwrap();
        optimizer.add_tensor(Tensor::new("late", [2]).storage(Storage::BorrowedGrads)).unwrap();
        refused!(optimizer.step(), InvalidTensor, "\"late\"");
    }

    fn a_resize_to_as_many_rows_drops_the_mask(new) {
        let (description, [id]) = describe(Sgd { lr: 1.0, ..Sgd::default() }, StepOptions::default(), [&[2, 1]]);
        let mut optimizer = new(description).unwrap();
        optimizer.write_grads(id, &[1.0, 2.0]).unwrap();
        optimizer.write_mask(id, Some(&[1, 0])).unwrap();
        optimizer.resize(&[id], &[1, 0]).unwrap();
        refused!(optimizer.step(), InvalidTensor, "mask", "resize");
        optimizer.write_mask(id, Some(&[0, 1])).unwrap();
        optimizer.step().unwrap();
        assert_eq!(optimizer.read_weights(id).unwrap(), [0.0, -1.0]);
    }
}

#[test]
fn a_range_from_before_a_resize_can_no_longer_be_used() {
    let (description, [id, _]) = describe(Sgd::default(), all_kernels(), [&[2, 4], &[100_000]]);
    let mut optimizer = GpuOptimizer::new(gpu(), description).unwrap();
    let ranges =
        [GpuOptimizer::weight_ranges, GpuOptimizer::grad_ranges, GpuOptimizer::average_ranges];
    let stale = ranges.map(|ranges| ranges(&optimizer, id).unwrap().remove(0));
    optimizer.resize(&[id], &[1, 0]).unwrap();
    for range in stale {
        let scope = gpu().device().push_error_scope(wgpu::ErrorFilter::Validation);
        submit(gpu(), |encoder| copy(encoder, &upload(gpu(), &[1.0_f32; 8]), &range));
        assert!(pollster::block_on(scope.pop()).unwrap().to_string().contains("destroyed"));
    }
}

#[test]
fn a_recorded_step_fails_once_a_change_has_overtaken_it() {
    let changes: [fn(&mut GpuOptimizer) -> Result<()>; 4] = [
        GpuOptimizer::swap_in_average,
        GpuOptimizer::restart_schedule,
        |optimizer| optimizer.replace_group(GroupId::default(), Lion::default()),
        |optimizer| {
            let how = LoadOptions { weights: Weights::None, ..LoadOptions::default() };
            optimizer.load_from(&Checkpoint::from_bytes(saved(optimizer))?, how)
        },
    ];
    for change in changes {
        let options = StepOptions { ema_decay: Some(0.5), ..StepOptions::default() };
        let mut optimizer =
            GpuOptimizer::new(gpu(), describe(Sgd::default(), options, [&[1]]).0).unwrap();
        let scope = gpu().device().push_error_scope(wgpu::ErrorFilter::Validation);
        submit(gpu(), |encoder| optimizer.record(encoder).and_then(|()| change(&mut optimizer)))
            .unwrap();
        assert!(pollster::block_on(scope.pop()).unwrap().to_string().contains("destroyed"));
        optimizer.swap_back().and_then(|()| optimizer.step()).unwrap();
        assert_eq!(optimizer.report().unwrap().applied_steps, 1);
    }
}

#[test]
fn ranges_and_the_loss_scale_stay_valid_while_tensors_are_added() {
    let options = StepOptions { loss_scale: Some(LossScale::Fixed(4.0)), ..StepOptions::default() };
    let (description, [id]) = describe(Sgd { lr: 1.0, ..Sgd::default() }, options, [&[1]]);
    let mut optimizer = GpuOptimizer::new(gpu(), description).unwrap();
    let (weights, scale) =
        (optimizer.weight_ranges(id).unwrap().remove(0), optimizer.loss_scale_range());
    for index in 0..1000 {
        optimizer.add_tensor(Tensor::new(format!("late{index}"), [100])).unwrap();
    }
    optimizer.write_grads(id, &[8.0]).unwrap();
    optimizer.step().unwrap();
    assert_eq!(
        (download::<f32>(gpu(), &weights), download::<f32>(gpu(), &scale)),
        (vec![-2.0], vec![4.0])
    );
    assert!(optimizer.dispatches().unwrap() <= 20);
}

#[test]
fn a_tensor_that_is_set_aside_needs_no_weights_and_its_average_rests() {
    let mut description = Description::new(Sgd { lr: 1.0, ..Sgd::default() });
    description.options.ema_decay = Some(0.5);
    let id = description.add_tensor(Tensor::new("w", [1]).storage(Storage::Borrowed));
    let mut optimizer = GpuOptimizer::new(gpu(), description).unwrap();
    optimizer.set_aside(id).unwrap();
    optimizer.step().unwrap();

    let weights = upload(gpu(), &[0.0_f32]);
    optimizer.bind_weights(id, weights.clone()).unwrap();
    optimizer.bind_grads(id, Some(upload(gpu(), &[2.0_f32]))).unwrap();
    optimizer.step().and_then(|()| optimizer.step()).unwrap();
    optimizer.set_aside(id).and_then(|()| optimizer.step()).unwrap();
    assert_eq!(optimizer.read_average(id).unwrap(), [-3.0]);
    optimizer.bind_weights(id, weights).and_then(|()| optimizer.step()).unwrap();
    assert_eq!(
        (optimizer.read_average(id).unwrap(), optimizer.read_weights(id).unwrap()),
        (vec![-3.5], vec![-4.0])
    );
}

#[test]
fn lent_weights_are_swapped_with_their_average() {
    let mut description = Description::new(Sgd { lr: 1.0, ..Sgd::default() });
    description.options.ema_decay = Some(0.5);
    let id = description.add_tensor(Tensor::new("w", [1]).storage(Storage::Borrowed));
    let mut optimizer = CpuOptimizer::new(description).unwrap();
    let mut weights = [0.0_f32];
    for _ in 0..2 {
        optimizer.step_lent([Lent::new(id).weights(&mut weights).grads(&mut [2.0_f32])]).unwrap();
    }
    refused!(optimizer.swap_in_average(), InvalidTensor, "borrowed");
    optimizer.swap_in_average_lent([Lent::new(id).weights(&mut weights)]).unwrap();
    assert_eq!(weights, [-3.0]);
    refused!(
        optimizer.step_lent([Lent::new(id).weights(&mut weights)]),
        AverageSwappedIn,
        "swap_back"
    );
    optimizer.swap_back_lent([Lent::new(id).weights(&mut weights)]).unwrap();
    assert_eq!(weights, [-4.0]);
}

#[test]
fn a_recorded_report_has_the_statistics_of_its_own_step() {
    let options = StepOptions { statistics: true, ..StepOptions::default() };
    let (description, [id]) = describe(Sgd { lr: 1.0, ..Sgd::default() }, options, [&[2]]);
    let mut optimizer = GpuOptimizer::new(gpu(), description).unwrap();
    optimizer.write_grads(id, &[3.0, 4.0]).unwrap();
    let pending = submit(gpu(), |encoder| {
        [(); 2].map(|()| {
            optimizer.record(encoder).unwrap();
            optimizer.record_report(encoder).unwrap()
        })
    });
    for (mut pending, weight) in pending.into_iter().zip([5.0, 10.0]) {
        while pending.try_read().unwrap().is_none() {
            optimizer.wait().unwrap();
        }
        assert_close(pending.statistics().unwrap().get(id).unwrap().weight, weight, 1e-6);
    }
}

#[test]
fn a_recorded_report_has_statistics_that_were_switched_off_after_the_step() {
    let options = StepOptions { statistics: true, ..StepOptions::default() };
    let (description, [id]) = describe(Sgd::default(), options, [&[2]]);
    let mut optimizer = GpuOptimizer::new(gpu(), description).unwrap();
    optimizer.write_grads(id, &[3.0, 4.0]).unwrap();
    optimizer.step().unwrap();
    optimizer.set_options(StepOptions::default()).unwrap();
    let mut pending = submit(gpu(), |encoder| optimizer.record_report(encoder).unwrap());
    let report = std::iter::repeat_with(|| pending.try_read().unwrap()).flatten().next().unwrap();
    assert_close(report.grad_norm.unwrap(), 5.0, 1e-6);
    assert_close(pending.statistics().unwrap().get(id).unwrap().grad, 5.0, 1e-6);
}
