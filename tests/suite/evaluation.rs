//! Schedule-Free's two sets of weights never pass for each other.

use fusestep::*;

use crate::checkpoints::editing::arrays;
use crate::runs::*;
use crate::support::on_both;

/// A tensor under Schedule-Free, and one under a rule that has only one set of weights.
fn mixed() -> (Description, [TensorId; 2]) {
    let rule = ScheduleFreeAdamW { lr: 0.1, ..ScheduleFreeAdamW::default() };
    let (mut description, [free]) = describe(rule, StepOptions::default(), [&[37]]);
    let group = description.add_group(Adam::default());
    let plain = description.add_tensor(Tensor::new("plain", [5]).group(group));
    (description, [free, plain])
}

#[track_caller]
fn assert_near(got: &[f32], expected: &[f32]) {
    assert_eq!(got.len(), expected.len());
    assert!(got.iter().zip(expected).all(|(a, b)| (a - b).abs() < 2e-6), "{got:?} {expected:?}");
}

on_both! {
    fn the_evaluation_weights_are_the_mean_of_the_iterates(new) {
        let (description, [free, plain]) = mixed();
        let (mut optimizer, mut mean) = (trained(new(description), 0), vec![0.0; 37]);
        assert_eq!(optimizer.read_evaluation_weights(free).unwrap(), optimizer.read_weights(free).unwrap());
        for step in 0..8 {
            feed(&mut optimizer, step);
            optimizer.step().unwrap();
            let iterate = &optimizer.read_state(free).unwrap().arrays["z"];
            mean.iter_mut().zip(iterate).for_each(|(mean, z)| *mean += z / 8.0);
        }
        assert_near(&optimizer.read_evaluation_weights(free).unwrap(), &mean);
        let (before, untouched) = (Snapshot::of(&optimizer), optimizer.read_weights(plain).unwrap());

        optimizer.swap_in_evaluation_weights().unwrap();
        assert_near(&optimizer.read_weights(free).unwrap(), &mean);
        assert_near(&optimizer.read_evaluation_weights(free).unwrap(), &mean);
        assert_eq!(optimizer.read_weights(plain).unwrap(), untouched);
        for outcome in [optimizer.step(), optimizer.save_to(Vec::new(), Weights::Owned), optimizer.write_weights(free, &mean)] {
            assert!(matches!(outcome, Err(Error::EvaluationWeightsSwappedIn(_))), "{outcome:?}");
        }
        optimizer.swap_back().unwrap();
        before.assert_within(&Snapshot::of(&optimizer), ());
    }

    fn an_export_has_the_evaluation_weights_and_loading_it_starts_from_them(new) {
        let (description, [free, _]) = mixed();
        let mut optimizer = trained(new(description), 5);
        let (expected, mut bytes) = (optimizer.read_evaluation_weights(free).unwrap(), Vec::new());
        assert_ne!(expected, optimizer.read_weights(free).unwrap());
        optimizer.export_weights_to(&mut bytes, ExportOptions::default()).unwrap();
        assert_eq!(bytemuck::pod_collect_to_vec::<u8, f32>(&arrays(&bytes)["t0"].2), expected);

        optimizer.load_weights_from(&WeightsFile::from_bytes(bytes).unwrap()).unwrap();
        assert_eq!(optimizer.read_weights(free).unwrap(), expected);
        assert_eq!(optimizer.read_evaluation_weights(free).unwrap(), expected);
    }
}
