//! Reading many tensors in one call.

use fusestep::*;

use crate::buffers::cramped_gpu;
use crate::runs::*;
use crate::support::{gpu, on_both};

/// Ragged, empty and longer tensors in every format. The ids are shuffled, with one twice.
fn mixed() -> (Description, Vec<TensorId>) {
    let options = StepOptions { ema_decay: Some(0.5), ..StepOptions::default() };
    let (mut description, _) = describe(Sgd::default(), options, [&[5]]);
    let mut ids = Vec::new();
    for precision in PRECISIONS {
        let amsgrad = precision.state == StateFormat::F32;
        let group = Group::new(AdamW { amsgrad, ..AdamW::default() }).precision(precision);
        let group = description.add_group(group);
        for len in [77, 0, 40_001] {
            let tensor = Tensor::new(format!("{precision} {len}"), [len]).group(group);
            ids.push(description.add_tensor(tensor));
        }
    }
    random("order").shuffle(&mut ids);
    ids.push(ids[0]);
    (description, ids)
}

fn slices_match_single_reads<B: Backend>(optimizer: Result<Optimizer<B>>, ids: &[TensorId]) {
    let mut optimizer = trained(optimizer, 0);
    // Before the first step the averages come from the weights.
    for step in 0..3 {
        let (weights, grads) = (optimizer.read_weights(ids), optimizer.read_grads(ids));
        let (averages, states) = (optimizer.read_average(ids), optimizer.read_state(ids));
        let floats = [weights, grads, averages].map(Result::unwrap);
        let reads = [Optimizer::read_weights, Optimizer::read_grads, Optimizer::read_average];
        for (together, read) in floats.iter().zip(reads) {
            let alone: Vec<Vec<f32>> =
                ids.iter().map(|&id| read(&optimizer, id).unwrap()).collect();
            assert!(*together == alone, "after {step} steps");
        }
        let alone: Vec<_> = ids.iter().map(|&id| optimizer.read_state(id).unwrap()).collect();
        assert!(states.unwrap() == alone, "after {step} steps");

        feed(&mut optimizer, step);
        // So that the step counts differ.
        optimizer.set_frozen(ids[1], step == 0).unwrap();
        optimizer.step().unwrap();
    }
}

on_both! {
    fn a_slice_gives_what_single_reads_give(new) {
        let (description, ids) = mixed();
        slices_match_single_reads(new(description), &ids);
    }

    fn a_slice_may_be_empty_but_not_hold_a_foreign_id(new) {
        let options = StepOptions { ema_decay: Some(0.5), ..StepOptions::default() };
        let (_, [own, foreign]) = describe(Adam::default(), options, [&[2], &[3]]);
        let optimizer = new(describe(Adam::default(), options, [&[2]]).0).unwrap();
        assert_eq!(optimizer.read_average(&[]).unwrap().len(), 0);
        assert_eq!(optimizer.read_state(&[]).unwrap(), []);

        let (ids, expected) = (&[own, foreign], optimizer.read_weights(foreign).unwrap_err());
        let floats = [optimizer.read_weights(ids), optimizer.read_grads(ids), optimizer.read_average(ids)];
        let state = optimizer.read_state(ids).unwrap_err();
        for error in floats.map(Result::unwrap_err).into_iter().chain([state]) {
            assert_eq!(error.to_string(), expected.to_string());
        }
    }
}

#[test]
fn a_slice_may_take_many_round_trips() {
    let (description, ids) = mixed();
    slices_match_single_reads(GpuOptimizer::new(cramped_gpu(), description), &ids);
}

#[test]
fn small_tensors_share_one_round_trip() {
    let (description, ids) = describe(Adam::default(), StepOptions::default(), [&[7][..]; 200]);
    let optimizer = trained(GpuOptimizer::new(gpu(), description), 0);
    let (mut read, mut waits) = (std::pin::pin!(optimizer.read_weights_async(&ids)), 0);
    let weights = pollster::block_on(std::future::poll_fn(|context| {
        let poll = read.as_mut().poll(context);
        waits += u32::from(poll.is_pending());
        poll
    }));
    assert!(waits <= 1, "{waits}");
    let written: Vec<_> =
        tensors(&optimizer).iter().map(|(_, tensor)| weights_of(tensor)).collect();
    assert_eq!(weights.unwrap(), written);
}
