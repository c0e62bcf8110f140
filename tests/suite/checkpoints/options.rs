//! A load never swaps the program's settings for others without a word.

use serde_json::json;

use super::editing::with_manifest;
use super::*;
use crate::support::on_both;

const LR: f64 = 0.1;

fn sgd(options: StepOptions) -> Description {
    describe(Sgd { lr: LR, ..Sgd::default() }, options)
}

fn scheduled(warmup_steps: u32, decay: Decay) -> StepOptions {
    StepOptions { schedule: Schedule { warmup_steps, decay }, ..StepOptions::default() }
}

fn cosine(warmup_steps: u32, steps: u32) -> StepOptions {
    scheduled(warmup_steps, Decay::Cosine { steps, end_factor: 0.0 })
}

fn keep() -> LoadOptions {
    LoadOptions { keep_options: true, ..LoadOptions::default() }
}

fn restart(how: LoadOptions) -> LoadOptions {
    LoadOptions { restart_schedule: true, ..how }
}

fn after(steps: u32, options: StepOptions) -> Vec<u8> {
    let mut optimizer = CpuOptimizer::new(sgd(options)).unwrap();
    (0..steps).for_each(|_| optimizer.step().unwrap());
    saved(&optimizer)
}

/// What the converter writes for a run whose next step has the rate `next`.
fn converted(steps: u32, next: f64, initial: Option<f64>) -> Vec<u8> {
    with_manifest(&after(steps, StepOptions::default()), |manifest| {
        manifest["options"].take();
        manifest["groups"][0]["rule"]["lr"] = json!(next);
        manifest["groups"][0]["initial_lr"] = json!(initial);
    })
}

/// Steps once, and checks how far a gradient of 1 moves a weight of 0.
#[track_caller]
fn assert_next_rate<B: Backend>(optimizer: &mut Optimizer<B>, expected: f64) {
    let id = id(optimizer, "scalar");
    optimizer.write_weights(id, &[0.0]).unwrap();
    optimizer.write_grads(id, &[1.0]).unwrap();
    optimizer.step().unwrap();
    let rate = -f64::from(optimizer.read_weights(id).unwrap()[0]);
    assert!((rate - expected).abs() <= 1e-5 * expected, "{rate} is not {expected}");
}

on_both! {
    fn options_that_describe_the_loop_must_match(new) {
        let plain = StepOptions::default();
        let scaled = |scale| StepOptions { loss_scale: Some(scale), ..plain };
        let (fixed, dynamic) = (LossScale::Fixed(1024.0), LossScale::Dynamic(Default::default()));
        for (one, other, option) in [
            (scaled(fixed), plain, "loss_scale"),
            (scaled(dynamic), plain, "loss_scale"),
            (scaled(dynamic), scaled(fixed), "loss_scale"),
            (scaled(LossScale::Fixed(2.0)), scaled(fixed), "loss_scale"),
            (StepOptions { grad_scale: 0.25, ..plain }, plain, "grad_scale"),
            (StepOptions { zero_grads: true, ..plain }, plain, "zero_grads"),
            (StepOptions { max_grad_norm: Some(1.0), ..plain }, plain, "max_grad_norm"),
            (StepOptions { max_grad_value: Some(1.0), ..plain }, plain, "max_grad_value"),
            (StepOptions { skip_non_finite: true, ..plain }, plain, "skip_non_finite"),
        ] {
            for (own, theirs) in [(one, other), (other, one)] {
                let (mut optimizer, bytes) = (new(sgd(own)).unwrap(), after(2, theirs));
                let error = refused(&mut optimizer, &bytes, option);
                assert!(error.to_string().contains("`keep_options`"), "{error}");
                load_with(&mut optimizer, &bytes, keep()).unwrap();
                assert_eq!(optimizer.description().options, own);
            }
        }
    }

    fn any_dynamic_scale_goes_on_as_the_saved_one(new) {
        let dynamic = |scale| StepOptions { loss_scale: Some(LossScale::Dynamic(scale)), ..Default::default() };
        let growing = DynamicScale { init_scale: 8.0, growth_interval: 2, ..Default::default() };
        let from_torch = with_manifest(&converted(1, LR, None), |manifest| {
            manifest["scaler"] = json!(growing);
            manifest["progress"]["loss_scale"] = json!(8.0);
            manifest["progress"]["good_steps"] = json!(1);
        });
        for bytes in [&after(1, dynamic(growing)), &from_torch] {
            let mut optimizer = loaded(new(sgd(dynamic(DynamicScale::default()))), bytes);
            assert_next_rate(&mut optimizer, LR / 8.0);
            assert_eq!(optimizer.report().unwrap().loss_scale, 16.0);
        }
        assert_next_rate(&mut loaded(new(sgd(StepOptions::default())), &from_torch), LR);
    }

    fn a_group_that_was_split_off_does_not_get_its_decay_back(new) {
        let with_bias = |weight_decay: Option<f64>| {
            let mut description = describe(AdamW::default(), StepOptions::default());
            let group = weight_decay.map_or(GroupId::default(), |weight_decay| {
                description.add_group(AdamW { weight_decay, ..AdamW::default() })
            });
            description.add_tensor(Tensor::new("bias", [2]).group(group));
            description
        };
        let bytes = saved(&trained(CpuOptimizer::new(with_bias(None)), 1));
        let mut split = new(with_bias(Some(0.0))).unwrap();
        refused(&mut split, &bytes, "\"bias\" was saved in one group with \"matrix\"");
        load_with(&mut split, &bytes, keep()).unwrap();
        assert_eq!(split.description(), &with_bias(Some(0.0)));
        loaded(new(with_bias(Some(AdamW::default().weight_decay))), &bytes);
    }

    fn a_changed_schedule_that_is_over_is_refused_or_restarted(new) {
        let bytes = after(10, cosine(0, 10));
        for own in [
            cosine(0, 5),
            cosine(2, 8),
            scheduled(0, Decay::Linear { steps: 5, end_factor: 0.1 }),
            scheduled(0, Decay::Exponential { gamma: 0.4 }),
            scheduled(4, Decay::Constant),
        ] {
            for how in [keep(), LoadOptions::default()] {
                let mut optimizer = new(sgd(own)).unwrap();
                refused_with(&mut optimizer, &bytes, how, "`restart_schedule`");
                load_with(&mut optimizer, &bytes, restart(how)).unwrap();
                assert_next_rate(&mut optimizer, LR * own.schedule.factor(0));
                // The new position outlives a save, apart from the count of steps.
                let mut resumed = loaded(new(sgd(own)), &saved(&optimizer));
                assert_next_rate(&mut resumed, LR * own.schedule.factor(1));
                assert_eq!(resumed.report().unwrap().applied_steps, 12);
            }
        }
        for (own, rate) in [(cosine(0, 20), LR / 2.0), (cosine(0, 10), 0.0), (StepOptions::default(), LR)] {
            let mut optimizer = new(sgd(own)).unwrap();
            load_with(&mut optimizer, &bytes, keep()).unwrap();
            assert_next_rate(&mut optimizer, rate);
        }
    }

    fn a_running_optimizer_refuses_a_schedule_that_is_over_until_it_restarts(new) {
        let mut optimizer = loaded(new(sgd(cosine(0, 10))), &after(8, cosine(0, 10)));
        let error = optimizer.set_options(cosine(0, 2)).unwrap_err();
        assert!(error.to_string().contains("`restart_schedule`"), "{error}");
        assert_eq!(optimizer.description().options, cosine(0, 10));
        optimizer.restart_schedule().unwrap();
        optimizer.set_options(cosine(0, 2)).unwrap();
        assert_next_rate(&mut optimizer, LR);
        assert_next_rate(&mut optimizer, LR / 2.0);
        assert_eq!(optimizer.read_state(id(&optimizer, "scalar")).unwrap().step, 10);
    }

    fn a_converted_file_leaves_frozen_flags_and_column_rates_alone(new) {
        let bytes = with_manifest(&converted(1, LR, None), |manifest| {
            manifest["tensors"][2]["frozen"] = json!(true);
        });
        let mut optimizer = new(sgd(StepOptions::default())).unwrap();
        optimizer.set_frozen(id(&optimizer, "odd"), true).unwrap();
        optimizer.set_column_rates(id(&optimizer, "matrix"), Some(&[0.5; 32])).unwrap();
        let now = Checkpoint::from_bytes(saved(&loaded(Ok(optimizer), &bytes))).unwrap();
        let settings = now.tensors().map(|(_, saved)| (saved.frozen, saved.column_rates.is_some()));
        assert!(settings.eq([(false, true), (true, false), (true, false), (false, false)]));
    }

    fn a_converted_run_goes_on_at_its_next_rate(new) {
        let same = cosine(4, 16);
        let rate = |step| LR * same.schedule.factor(step);
        for initial in [Some(LR), None] {
            let bytes = converted(16, rate(16), initial);
            for (own, second) in [
                (same, rate(17)),
                (StepOptions::default(), rate(16)),
                (StepOptions { lr_scale: 0.25, ..StepOptions::default() }, rate(16)),
                (scheduled(0, Decay::Exponential { gamma: 0.9 }), 0.9 * rate(16)),
            ] {
                let mut optimizer = loaded(new(sgd(own)), &bytes);
                assert_next_rate(&mut optimizer, rate(16));
                assert_next_rate(&mut optimizer, second);
            }
        }
    }

    fn a_converted_warm_up_from_zero_is_followed_exactly(new) {
        let linear = scheduled(4, Decay::Linear { steps: 2, end_factor: 0.0 });
        let segments = [
            Segment::Linear { steps: 4, from: 0.0, to: 1.0 },
            Segment::Linear { steps: 2, from: 1.0, to: 0.0 },
        ];
        let from_zero = scheduled(0, Schedule::from_segments(&segments).unwrap().decay);
        let one_step = [Segment::Linear { steps: 1, from: 0.0, to: 1.0 }];
        let falling = [0.0, 0.25, 0.5, 0.75, 1.0, 0.5, 0.0, 0.0];
        for (own, factors) in [
            (linear, falling),
            (from_zero, falling),
            (scheduled(4, Decay::Constant), [0.0, 0.25, 0.5, 0.75, 1.0, 1.0, 1.0, 1.0]),
            (scheduled(0, Schedule::from_segments(&one_step).unwrap().decay), [0.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]),
        ] {
            for (moved, initial) in (0..5).flat_map(|moved| [(moved, Some(LR)), (moved, None)]) {
                let mut bytes = converted(moved as u32, LR * factors[moved], initial);
                // The same program also resumes from its own checkpoint after every step.
                for factor in &factors[moved..] {
                    let mut optimizer = loaded(new(sgd(own)), &bytes);
                    assert_next_rate(&mut optimizer, factor * LR);
                    bytes = saved(&optimizer);
                }
            }
        }
        // With its own options kept, the program has its own warm-up, and decays on time.
        let mut optimizer = new(sgd(linear)).unwrap();
        load_with(&mut optimizer, &converted(2, LR / 2.0, Some(LR)), keep()).unwrap();
        for factor in [0.75, 1.0, 1.0, 0.5, 0.0] {
            assert_next_rate(&mut optimizer, factor * LR);
        }
    }

    fn a_converted_rate_that_cannot_go_on_is_refused(new) {
        let slow_rise = Segment::Linear { steps: 1000, from: 0.0, to: 1.0 };
        let slow_rise = Schedule::from_segments(&[slow_rise]).unwrap();
        for initial in [Some(LR), None] {
            for (steps, next, own) in [
                (0, 0.0, StepOptions::default()),
                (2, 0.0, cosine(4, 16)),
                (10, 0.0, StepOptions::default()),
                (10, 0.0, cosine(0, 5)),
                (10, LR / 2.0, cosine(0, 5)),
                (10, LR, cosine(1000, 1000)),
                (10, LR, StepOptions { schedule: slow_rise, ..StepOptions::default() }),
            ] {
                let (mut optimizer, bytes) = (new(sgd(own)).unwrap(), converted(steps, next, initial));
                refused(&mut optimizer, &bytes, "`restart_schedule`");
                if own == cosine(0, 5) {
                    refused_with(&mut optimizer, &bytes, keep(), "`restart_schedule`");
                }
                load_with(&mut optimizer, &bytes, restart(LoadOptions::default())).unwrap();
                assert_next_rate(&mut optimizer, LR * own.schedule.factor(0));
            }
        }
    }
}

#[test]
fn the_converters_notes_outlive_a_run() {
    let origin = json!({"groups": [{"fused": true}]});
    let bytes = with_manifest(&converted(1, LR, None), |file| file["origin"] = origin.clone());
    let optimizer = loaded(CpuOptimizer::new(sgd(StepOptions::default())), &bytes);
    with_manifest(&saved(&optimizer), |manifest| assert_eq!(manifest["origin"], origin));
}
