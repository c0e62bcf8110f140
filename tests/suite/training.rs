//! Clipping, loss scaling, skipping, schedules, freezing and the average, beyond what the recorded
//! PyTorch runs reach.

use fusestep::*;

use crate::runs::*;
use crate::support::on_both;

fn plain() -> Sgd {
    Sgd { lr: 1.0, ..Sgd::default() }
}

fn clipping(max: f64) -> StepOptions {
    StepOptions { max_grad_norm: Some(max), ..StepOptions::default() }
}

on_both! {
    fn the_norm_is_right_and_repeats_exactly(new) {
        let (description, _) = describe(plain(), clipping(1.0), [&[150_001], &[3], &[70_000]]);
        let expected = trained(Reference::new(description.clone()), 1).report().unwrap();
        let [first, rest @ ..] = [(); 3].map(|()| trained(new(description.clone()), 1).report().unwrap());
        assert_close(first.grad_norm.unwrap(), expected.grad_norm.unwrap(), 1e-6);
        assert_eq!(rest, [first; 2]);
    }

    fn gradients_of_any_size_clip_to_the_norm(new) {
        for (size, max) in [(1e10, 1.0), (1e13, 1.0), (1e19, 1.0), (1e30, 1e-3), (f32::MAX, 1e-6), (f32::MAX, 1e30)] {
            let (description, [large, small]) = describe(plain(), clipping(max), [&[10_000], &[1]]);
            let mut optimizer = new(description).unwrap();
            optimizer.write_grads(large, &[-size; 10_000]).unwrap();
            optimizer.write_grads(small, &[1.0]).unwrap();
            optimizer.step().unwrap();
            assert_close(optimizer.report().unwrap().grad_norm.unwrap(), 100.0 * f64::from(size), 2e-6);
            assert_close(optimizer.read_weights(large).unwrap()[9999], max / 100.0, 2e-6);
        }
    }

    fn gradients_that_a_loss_scale_makes_huge_are_not_clipped(new) {
        let options = StepOptions { loss_scale: Some(LossScale::Fixed(1e24)), ..clipping(10.0) };
        let (description, [id]) = describe(plain(), options, [&[2]]);
        let mut optimizer = new(description).unwrap();
        optimizer.write_grads(id, &[3e24, 4e24]).unwrap();
        optimizer.step().unwrap();
        assert_close(optimizer.report().unwrap().grad_norm.unwrap(), 5.0, 1e-6);
        assert_close(optimizer.read_weights(id).unwrap()[1], -4.0, 1e-6);
    }

    fn one_bad_gradient_skips_every_group_and_only_zeroes(new) {
        let options = StepOptions {
            loss_scale: Some(LossScale::Dynamic(DynamicScale { init_scale: 8.0, ..Default::default() })),
            schedule: Schedule { warmup_steps: 8, ..Schedule::default() },
            ..all_kernels()
        };
        let (mut description, [bad]) = describe(plain(), options, [&[5000]]);
        for precision in PRECISIONS {
            let group = description.add_group(Group::new(AdamW::default()).precision(precision));
            description.add_tensor(Tensor::new(precision.to_string(), [77]).group(group));
        }
        let mut optimizer = trained(new(description), 2);
        let before = Snapshot::of(&optimizer);
        feed(&mut optimizer, 2);
        let mut grads = [1.0; 5000];
        grads[4999] = f32::INFINITY;
        optimizer.write_grads(bad, &grads).unwrap();
        optimizer.step().unwrap();

        before.assert_within(&Snapshot::of(&optimizer), ());
        for (id, _) in tensors(&optimizer) {
            assert!(optimizer.read_grads(id).unwrap().iter().all(|&grad| grad == 0.0));
        }
        let report = optimizer.report().unwrap();
        assert_eq!((report.skipped, report.applied_steps, report.skipped_steps), (true, 2, 1));
        assert_eq!((report.non_finite, report.grad_norm, report.loss_scale), (1, None, 4.0));
        optimizer.step().unwrap();
        let report = optimizer.report().unwrap();
        assert_eq!((report.skipped, report.lr, report.total_non_finite), (false, 3.0 / 8.0, 1));
    }

    fn a_dynamic_scale_stays_usable_through_endless_overflows_and_growth(new) {
        let dynamic = DynamicScale { growth_interval: 1, growth_factor: 1e3, backoff_factor: 1e-3, ..Default::default() };
        let options = StepOptions { loss_scale: Some(LossScale::Dynamic(dynamic)), ..StepOptions::default() };
        let (description, [id]) = describe(plain(), options, [&[1]]);
        let mut optimizer = new(description).unwrap();
        for (grad, weight) in [(f32::NAN, -1.0), (0.0, -2.0)] {
            optimizer.write_grads(id, &[grad]).unwrap();
            (0..40).for_each(|_| optimizer.step().unwrap());
            optimizer.write_grads(id, &[optimizer.report().unwrap().loss_scale]).unwrap();
            optimizer.step().unwrap();
            assert_close(optimizer.read_weights(id).unwrap()[0], weight, 1e-6);
        }
    }

    fn a_frozen_tensor_keeps_its_weights_and_state_and_counts_for_nothing(new) {
        let (description, [frozen, live]) = describe(AdamW::default(), all_kernels(), [&[3], &[2]]);
        let mut optimizer = trained(new(description), 2);
        let mut before = Snapshot::of_tensor(&optimizer, frozen);
        before.0.retain(|(_, array), _| array != "average");
        optimizer.set_frozen(frozen, true).unwrap();
        optimizer.write_grads(frozen, &[f32::INFINITY, 7.0, 7.0]).unwrap();
        optimizer.write_grads(live, &[3.0, 4.0]).unwrap();
        optimizer.step().unwrap();
        before.assert_within(&Snapshot::of(&optimizer), ());
        assert_eq!(optimizer.read_grads(frozen).unwrap(), [0.0; 3], "they would pile up until it thaws");
        assert_close(optimizer.report().unwrap().grad_norm.unwrap(), 5.0, 1e-6);

        optimizer.set_frozen(frozen, false).unwrap();
        feed(&mut optimizer, 3);
        optimizer.step().unwrap();
        assert_eq!([frozen, live].map(|id| optimizer.read_state(id).unwrap().step), [3, 4]);
    }

    fn step_options_change_between_steps(new) {
        let off = StepOptions::default();
        let (description, [id]) = describe(plain(), off, [&[2]]);
        let mut optimizer = new(description).unwrap();
        optimizer.write_grads(id, &[-3.0, -4.0]).unwrap();
        for (options, weight, norm) in [
            (off, 4.0, false),
            (clipping(1.0), 4.8, true),
            (clipping(2.0), 6.4, true),
            (StepOptions { max_grad_value: Some(0.5), ..off }, 6.9, false),
            (StepOptions { zero_grads: true, grad_scale: 0.25, ..off }, 7.9, false),
            (off, 7.9, false),
        ] {
            optimizer.set_options(options).unwrap();
            optimizer.step().unwrap();
            assert_close(optimizer.read_weights(id).unwrap()[1], weight, 1e-6);
            assert_eq!(optimizer.report().unwrap().grad_norm.is_some(), norm);
        }
    }

    fn the_average_starts_for_frozen_tensors_and_hidden_rows(new) {
        let (description, [frozen, rows]) = describe(plain(), all_kernels(), [&[2], &[2, 1]]);
        let mut optimizer = new(description).unwrap();
        for id in [frozen, rows] {
            optimizer.write_weights(id, &[8.0, 0.0]).unwrap();
        }
        assert_eq!(optimizer.read_average(rows).unwrap(), [8.0, 0.0]);
        optimizer.set_frozen(frozen, true).unwrap();
        optimizer.write_mask(rows, Some(&[0, 0])).unwrap();
        optimizer.step().unwrap();

        optimizer.set_frozen(frozen, false).unwrap();
        optimizer.write_mask(rows, None).unwrap();
        for id in [frozen, rows] {
            optimizer.write_grads(id, &[-2.0, -2.0]).unwrap();
        }
        optimizer.step().unwrap();
        assert_eq!([frozen, rows].map(|id| optimizer.read_average(id).unwrap()), [[9.0, 1.0]; 2]);
    }

    fn the_average_goes_on_while_weights_rest(new) {
        let options = StepOptions { ema_decay: Some(0.99), ..StepOptions::default() };
        let (description, ids @ [frozen, rows]) = describe(plain(), options, [&[999], &[333, 3]]);
        let mut optimizer = new(description).unwrap();
        optimizer.step().unwrap();
        ids.into_iter().for_each(|id| optimizer.write_weights(id, &[1.0; 999]).unwrap());
        optimizer.set_frozen(frozen, true).unwrap();
        optimizer.write_mask(rows, Some(&(0..333).map(|row| u32::from(row % 7 == 0)).collect::<Vec<_>>())).unwrap();
        (0..100).for_each(|_| optimizer.step().unwrap());
        for average in optimizer.read_average(&ids).unwrap().concat() {
            assert_close(average, 1.0 - 0.99_f64.powi(100), 2e-6);
        }
    }

    fn a_slow_average_closes_a_gap_below_its_last_place(new) {
        let options = StepOptions { ema_decay: Some(0.999_999), ..StepOptions::default() };
        let (description, ids @ [_, frozen]) = describe(plain(), options, [&[4096], &[4096]]);
        let mut optimizer = new(description).unwrap();
        optimizer.set_frozen(frozen, true).unwrap();
        for (weight, steps) in [(-3.0, 1), (-3.01, 500)] {
            ids.into_iter().for_each(|id| optimizer.write_weights(id, &[weight; 4096]).unwrap());
            (0..steps).for_each(|_| optimizer.step().unwrap());
        }
        for average in optimizer.read_average(&ids).unwrap() {
            assert_close(mean(&average) + 3.0, -0.01 * 500e-6, 0.02);
        }
    }

    fn a_skipped_first_step_starts_no_average(new) {
        let (description, [frozen, live]) = describe(plain(), all_kernels(), [&[1], &[1]]);
        let mut optimizer = new(description).unwrap();
        optimizer.set_frozen(frozen, true).unwrap();
        for (weight, grad) in [(1.0, f32::NAN), (2.0, 0.0), (3.0, f32::NAN)] {
            optimizer.write_weights(frozen, &[weight]).unwrap();
            optimizer.write_grads(live, &[grad]).unwrap();
            optimizer.step().unwrap();
        }
        assert_eq!(optimizer.read_average(frozen).unwrap(), [2.0]);
    }

    fn bias_correction_holds_from_the_first_step_to_the_last(new) {
        let rule = Adam { lr: 1.0, betas: (0.99, 0.999_999), ..Adam::default() };
        for step in [0, 1, 99, 999_999, 1 << 24, u32::MAX - 1, u32::MAX] {
            let (description, [id]) = describe(rule, StepOptions::default(), [&[1]]);
            let mut optimizer = new(description).unwrap();
            optimizer.write_state(id, &State { step, ..optimizer.read_state(id).unwrap() }).unwrap();
            optimizer.write_grads(id, &[1.0]).unwrap();
            optimizer.step().unwrap();
            let count = step.saturating_add(1);
            let corrected = |beta: f64| (1.0 - beta) / (1.0 - beta.powf(count.into()));
            let expected = -corrected(rule.betas.0) / (corrected(rule.betas.1).sqrt() + rule.eps);
            assert_close(optimizer.read_weights(id).unwrap()[0], expected, 2e-6);
            assert_eq!(optimizer.read_state(id).unwrap().step, count);
        }
    }
}
