//! Schedules made of segments. `tests/python/test_schedules.py` holds them to PyTorch's and
//! transformers' own schedulers.

use fusestep::*;
use serde_json::json;

use crate::checkpoints::editing::with_manifest;
use crate::support::on_both;

const ENDLESS: u32 = u32::MAX;

fn sgd(schedule: Schedule) -> Description {
    let mut description = Description::new(Sgd { lr: 1.0, ..Sgd::default() });
    description.options.schedule = schedule;
    description.add_tensor(Tensor::new("w", [1]));
    description
}

fn saved<B: Backend>(optimizer: &Optimizer<B>) -> Vec<u8> {
    let mut bytes = Vec::new();
    optimizer.save_to(&mut bytes, Weights::default()).unwrap();
    bytes
}

/// Steps, and checks how far a gradient of 1 moves a weight of 0 each time.
#[track_caller]
fn assert_rates<B: Backend>(optimizer: &mut Optimizer<B>, expected: &[f64]) {
    let id = optimizer.description().tensors().next().unwrap().0;
    optimizer.write_grads(id, &[1.0]).unwrap();
    for (step, expected) in expected.iter().enumerate() {
        optimizer.write_weights(id, &[0.0]).unwrap();
        optimizer.step().unwrap();
        let rate = -f64::from(optimizer.read_weights(id).unwrap()[0]);
        let schedule = optimizer.description().options.schedule;
        // The device stops a decay by `gamma` near the smallest normal f32.
        let is_close = (rate - expected).abs() <= 1e-5 * expected + 1e-30;
        assert!(is_close, "step {step} has {rate}, not {expected}, in {schedule:?}");
    }
}

/// Puts the optimizer at `position` of `schedule`, without taking that many steps.
fn jump<B: Backend>(optimizer: &mut Optimizer<B>, schedule: Schedule, position: u32) {
    let bytes = with_manifest(&saved(&CpuOptimizer::new(sgd(schedule)).unwrap()), |manifest| {
        manifest["progress"]["schedule_steps"] = json!(position);
    });
    optimizer.load_from(&Checkpoint::from_bytes(bytes).unwrap(), LoadOptions::default()).unwrap();
}

fn random_segment(random: &mut fastrand::Rng, steps: u32) -> Segment {
    let [from, to] = [(); 2].map(|()| random.choice([0.0, 0.01, 0.3, 1.0, 25.0]).unwrap());
    match random.u8(..7) {
        0 => Segment::Constant { steps, factor: from },
        1 => Segment::Linear { steps, from, to },
        2 => Segment::Cosine { steps, from, to },
        3 => Segment::Sqrt { steps, from, to },
        4 => Segment::Polynomial { steps, from, to, power: 0.25 + 2.0 * random.f64() },
        5 => Segment::Exponential { steps, from, gamma: 0.01_f64.powf(1.0 / f64::from(steps + 2)) },
        _ => Segment::InverseSqrt { steps, from, timescale: random.u32(1..100) },
    }
}

/// The lengths of up to five segments, of which the last is not empty, and their restarts.
fn random_outline(random: &mut fastrand::Rng, longest: u32) -> (Vec<u32>, Restarts) {
    let mut lengths: Vec<_> = (0..random.u8(..5)).map(|_| random.u32(..longest)).collect();
    lengths.push(random.u32(1..longest));
    let restarts = Restarts {
        first_segment: random.usize(..lengths.len()),
        cycles: random.choice([1, 2, 3, ENDLESS]).unwrap(),
        stretch: random.u32(1..4),
        gamma: random.choice([1.0, 0.999_999_9]).unwrap(),
    };
    (lengths, restarts)
}

#[test]
fn restarts_equal_their_cycles_written_out() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let (lengths, restarts) = random_outline(&mut random, 6);
        let restarts = Restarts { gamma: 0.5, ..restarts };
        let ends: Vec<_> = lengths.iter().map(|_| (random.f64(), random.f64())).collect();
        let (mut expected, mut last) = (Vec::new(), 0.0);
        for cycle in (0..restarts.cycles).take(100) {
            let first = if cycle == 0 { 0 } else { restarts.first_segment };
            let height = 0.5_f64.powi(cycle as i32);
            for (&steps, &(from, to)) in lengths.iter().zip(&ends).skip(first) {
                let steps = steps * restarts.stretch.pow(cycle);
                let factor = |step| from + (to - from) * f64::from(step) / f64::from(steps);
                expected.extend((0..steps).map(|step| height * factor(step)));
                last = height * to;
            }
            if expected.len() >= 100 {
                break;
            }
        }
        expected.resize(100, last);
        let linear = |(&steps, &(from, to))| Segment::Linear { steps, from, to };
        let segments: Vec<_> = lengths.iter().zip(&ends).map(linear).collect();
        let schedule = Schedule::with_restarts(&segments, restarts).unwrap();
        for (step, expected) in (0..).zip(expected) {
            let factor = schedule.factor(step);
            assert!((factor - expected).abs() <= 1e-12 * expected, "step {step} of {schedule:?}");
        }
    }
}

on_both! {
    fn a_warm_up_from_zero_then_stable_then_decay(new) {
        let schedule = Schedule::from_segments(&[
            Segment::Linear { steps: 4, from: 0.0, to: 1.0 },
            Segment::Constant { steps: 2, factor: 1.0 },
            Segment::Constant { steps: 0, factor: 7.0 },
            Segment::Cosine { steps: 3, from: 1.0, to: 0.2 },
        ]);
        let mut optimizer = new(sgd(schedule.unwrap())).unwrap();
        let rates = [0.0, 0.25, 0.5, 0.75, 1.0, 1.0, 1.0, 0.8, 0.4, 0.2, 0.2];
        assert_rates(&mut optimizer, &rates);
        optimizer.restart_schedule().unwrap();
        assert_rates(&mut optimizer, &rates);
    }

    fn milestones_follow_a_warm_up_in_any_order(new) {
        let schedule = Schedule::multi_step(&[3, 1, 3], 0.5).unwrap();
        let mut optimizer = new(sgd(Schedule { warmup_steps: 2, ..schedule })).unwrap();
        assert_rates(&mut optimizer, &[0.5, 1.0, 1.0, 0.5, 0.5, 0.125, 0.125]);
    }

    fn every_slot_is_reached(new) {
        let factors: Vec<_> = (1..=limits::MAX_SCHEDULE_SEGMENTS).map(|n| n as f64).collect();
        let constant = |&factor| Segment::Constant { steps: 1, factor };
        let segments: Vec<_> = factors.iter().map(constant).collect();
        let schedule = Schedule::with_restarts(&segments, Restarts::default()).unwrap();
        assert_rates(&mut new(sgd(schedule)).unwrap(), &factors.repeat(2));
    }

    fn a_loaded_run_has_the_right_rate_anywhere_in_any_schedule(new) {
        let mut random = fastrand::Rng::with_seed(2);
        let mut optimizer = new(sgd(Schedule::default())).unwrap();
        for round in 0..150 {
            let (lengths, restarts) = random_outline(&mut random, [6, 1000, 1 << 27][round % 3]);
            let segments: Vec<_> =
                lengths.iter().map(|&steps| random_segment(&mut random, steps)).collect();
            let schedule = Schedule::with_restarts(&segments, restarts).unwrap();
            // Rates near zero lose their digits most easily, and those lie where segments meet.
            let once: u32 = lengths.iter().sum();
            let cycle: u32 = lengths[restarts.first_segment..].iter().sum();
            let joints = [0, lengths[0], once, once + cycle * restarts.stretch, ENDLESS];
            let anywhere = random.u32(..) >> random.u32(..32);
            for position in joints.map(|joint| joint.saturating_sub(1)).into_iter().chain([anywhere]) {
                jump(&mut optimizer, schedule, position);
                assert_eq!(optimizer.description().options.schedule, schedule);
                let rates = [0, 1, 2].map(|step| schedule.factor(position.saturating_add(step)));
                assert_rates(&mut optimizer, &rates);
            }
        }
    }

    fn a_running_schedule_can_be_given_its_decay(new) {
        let stable_for = |steps, decay: &[Segment]| {
            let start = [
                Segment::Linear { steps: 2, from: 0.0, to: 1.0 },
                Segment::Constant { steps, factor: 1.0 },
            ];
            sgd(Schedule::from_segments(&[&start, decay].concat()).unwrap())
        };
        let mut optimizer = new(stable_for(ENDLESS, &[])).unwrap();
        assert_rates(&mut optimizer, &[0.0, 0.5, 1.0, 1.0, 1.0, 1.0]);
        let decay = [Segment::Linear { steps: 2, from: 1.0, to: 0.0 }];
        let error = optimizer.set_options(stable_for(2, &decay).options).unwrap_err();
        assert!(error.to_string().contains("already over at step 6"), "{error}");
        optimizer.set_options(stable_for(4, &decay).options).unwrap();
        assert_rates(&mut optimizer, &[1.0, 0.5, 0.0, 0.0]);
    }

    fn restarts_are_over_after_their_last_cycle_or_once_they_have_faded(new) {
        let cosine = [Segment::Cosine { steps: 2, from: 1.0, to: 0.0 }];
        for (restarts, is_over) in [
            (Restarts::default(), false),
            (Restarts { cycles: 6, ..Restarts::default() }, false),
            (Restarts { cycles: 5, ..Restarts::default() }, true),
            (Restarts { gamma: 0.5, ..Restarts::default() }, false),
            (Restarts { gamma: 0.1, ..Restarts::default() }, true),
        ] {
            let mut optimizer = new(sgd(Schedule::default())).unwrap();
            assert_rates(&mut optimizer, &[1.0; 10]);
            let options = sgd(Schedule::with_restarts(&cosine, restarts).unwrap()).options;
            assert_eq!(optimizer.set_options(options).is_err(), is_over, "{restarts:?}");
        }
    }
}

#[test]
fn a_bad_schedule_is_refused_by_name() {
    let constant = |steps| json!({"constant": {"steps": steps, "factor": 1}});
    let second = |segment| json!({"segments": [constant(1), segment]});
    let restarted =
        |restarts| json!({"segments": [constant(1), constant(0)], "restarts": restarts});
    for (schedule, cause) in [
        (json!({"segments": []}), "`segments` must not be empty"),
        (json!({"segments": vec![constant(1); 33]}), "33 segments is past the limit of 32"),
        (json!({"segments": [constant(1)], "decay": "constant"}), "cannot be combined"),
        (json!({"restarts": {}}), "`restarts` needs `segments`"),
        (
            json!({"segments": [constant(ENDLESS), constant(1)]}),
            "segment 0 of the schedule: `steps`",
        ),
        (json!({"segments": [constant(ENDLESS)], "restarts": {}}), "and that ends"),
        (
            second(json!({"linear": {"steps": 1, "from": -1, "to": 0}})),
            "segment 1 of the schedule: `from`",
        ),
        (second(json!({"cosine": {"steps": 1, "from": 1, "to": 1e7}})), "`to` is"),
        (second(json!({"cosine": {"steps": 1, "from": 1, "end_factor": 0}})), "`end_factor`"),
        (second(json!({"sqrt": {"from": 1, "to": 0}})), "missing field `steps`"),
        (second(json!({"polynomial": {"steps": 1, "from": 1, "to": 0, "power": 0}})), "`power`"),
        (second(json!({"exponential": {"from": 1, "gamma": 2}})), "`gamma`"),
        (second(json!({"inverse_sqrt": {"from": 1, "timescale": 0}})), "`timescale`"),
        (restarted(json!({"first_segment": 2})), "less than the number of segments, 2"),
        (restarted(json!({"first_segment": 1})), "at least one step"),
        (restarted(json!({"cycles": 0})), "`cycles`"),
        (restarted(json!({"stretch": 0})), "`stretch`"),
        (restarted(json!({"gamma": 0})), "`gamma`"),
        (restarted(json!({"t_mult": 2})), "`t_mult`"),
    ] {
        let case =
            json!({"optimizer": {"rule": "sgd"}, "tensors": [], "steps": [], "schedule": schedule});
        let file = with_manifest(
            &saved(&CpuOptimizer::new(sgd(Schedule::default())).unwrap()),
            |manifest| {
                manifest["options"]["schedule"] = schedule;
            },
        );
        let errors = [
            replay::Case::parse(case.to_string().as_bytes()).unwrap_err(),
            Checkpoint::from_bytes(file).unwrap_err(),
        ];
        for error in errors {
            assert!(error.to_string().contains(cause), "{error} does not mention {cause}");
        }
    }
    let not_a_number = Schedule::from_segments(&[Segment::Constant { steps: 1, factor: f64::NAN }]);
    assert!(matches!(not_a_number, Err(Error::InvalidOption { option: "factor", .. })));
    let negative = Schedule::multi_step(&[1], -1.0);
    assert!(matches!(negative, Err(Error::InvalidOption { option: "gamma", .. })));
}
