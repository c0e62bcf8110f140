//! Bad input gives a typed error that names its cause, and changes nothing.

use fusestep::wgpu::BufferUsages as Usage;
use fusestep::*;

use crate::buffers::*;
use crate::rows::Resize;
use crate::runs::*;
use crate::support::{gpu, on_both};

/// Asserts the error's variant, and that its message holds each of the words.
macro_rules! refused {
    ($result:expr, $variant:ident $(, $word:expr)*) => {{
        let error = $result.map(drop).unwrap_err();
        assert!(matches!(error, Error::$variant { .. }), "{error:?}");
        $(assert!(error.to_string().contains($word), "{error}");)*
    }};
}
pub(crate) use refused;

fn with_tensors(tensors: impl IntoIterator<Item = Tensor>) -> Description {
    let mut description = Description::new(Adam::default());
    tensors.into_iter().for_each(|tensor| _ = description.add_tensor(tensor));
    description
}

/// Ids that no description of these tests has.
fn foreign_ids() -> (TensorId, GroupId) {
    let (mut description, [.., tensor]) =
        describe(Sgd::default(), StepOptions::default(), [&[1]; 9]);
    (tensor, [(); 9].map(|()| description.add_group(Sgd::default()))[8])
}

on_both! {
    fn every_number_of_every_rule_is_checked(new) {
        for rule in Rule::all() {
            let fields = serde_json::to_value(rule).unwrap();
            for (key, value) in fields.as_object().unwrap() {
                for bad in [-0.1, 1e300] {
                    let mut fields = fields.clone();
                    fields[key] = match value {
                        _ if key == "beta2_decay" => (-bad).into(),
                        // A count of steps cannot be negative or huge.
                        serde_json::Value::Number(number) if number.is_f64() => bad.into(),
                        serde_json::Value::Array(three) if three.len() == 3 => [0.5, 0.5, bad * 1e5].into(),
                        serde_json::Value::Array(_) => [0.5, bad].into(),
                        _ => continue,
                    };
                    let rule: Rule = serde_json::from_value(fields).unwrap();
                    refused!(new(describe(rule, StepOptions::default(), [&[1]]).0), InvalidOption, key, "t0");
                }
            }
        }
    }

    fn a_bad_description_is_refused(new) {
        let int8 = |rule: Rule| Group::new(rule).precision(Precision::COMPACT);
        for (group, word) in [
            (Group::new(Adam { lr: f64::NAN, ..Adam::default() }), "lr"),
            (Group::new(Adam { betas: (1.0, 0.5), ..Adam::default() }), "betas[0]"),
            (Group::new(Sgd { nesterov: true, ..Sgd::default() }), "nesterov"),
            (int8(Adam { amsgrad: true, ..Adam::default() }.into()), "int8"),
            (int8(Adagrad::default().into()), "adagrad"),
            (int8(RmsProp::default().into()), "rmsprop"),
        ] {
            refused!(new(Description::new(group)), InvalidOption, word);
        }
        let tensor = |shape: &[usize]| Tensor::new("bias", shape);
        refused!(new(with_tensors([tensor(&[1]), tensor(&[2])])), DuplicateTensor, "bias");
        refused!(new(with_tensors([tensor(&[1]).group(foreign_ids().1)])), InvalidTensor, "bias");
        for shape in [&[usize::MAX, 2][..], &[0, usize::MAX], &[1 << 16, 1 << 16], &[1; 33]] {
            refused!(new(with_tensors([tensor(shape)])), TooLarge, "bias");
        }
        refused!(new(with_tensors([Tensor::new("é".repeat(600), [1])])), TooLarge, "name");
        let huge = (0..200).map(|index| Tensor::new(index.to_string(), [1 << 31]));
        refused!(new(with_tensors(huge)), TooLarge, "elements");
    }

    fn a_refused_call_changes_nothing(new) {
        let group = Group::new(AdamW::default()).precision(F16_MASTER);
        let (mut description, [id, longer, scalar]) = describe(group, all_kernels(), [&[2, 3], &[4], &[]]);
        let compact = description.add_group(Group::new(AdamW::default()).precision(Precision::COMPACT));
        let blocks = description.add_tensor(Tensor::new("blocks", [2]).group(compact));
        let mut optimizer = trained(new(description.clone()), 1);
        let (no_tensor, no_group) = foreign_ids();

        refused!(optimizer.write_weights(id, &[1.0; 5]), WrongLength, "t0", "6", "5");
        refused!(optimizer.write_grads(id, &[1.0; 7]), WrongLength, "t0");
        refused!(optimizer.write_weights(longer, &[1.0, 1.0, 1.0, f32::NAN]), InvalidTensor, "t1", "[3]");
        refused!(optimizer.write_weights(longer, &[1e5; 4]), InvalidTensor, "65504");
        refused!(optimizer.write_mask(id, Some(&[0; 3])), WrongLength, "t0", "mask");
        refused!(optimizer.write_mask(blocks, Some(&[0; 2])), InvalidTensor, "blocks", "int8");
        refused!(optimizer.set_column_rates(id, Some(&[0.0; 2])), WrongLength, "t0");
        refused!(optimizer.set_column_rates(id, Some(&[0.0, 0.0, f32::NAN])), InvalidOption, "t0");

        refused!(optimizer.write_state(id, &State::default()), InvalidTensor, "t0", "exp_avg");
        for (squares, word) in [(vec![-1.0; 6], "exp_avg_sq[0]"), (vec![1.0; 5], "needs 6")] {
            let arrays = [("exp_avg".into(), vec![9.0; 6]), ("exp_avg_sq".into(), squares)].into();
            let error = optimizer.write_state(id, &State { step: 9, arrays }).unwrap_err();
            assert!(error.to_string().contains(word), "{error}");
        }

        refused!(optimizer.set_lr(compact, -1.0), InvalidOption, "lr", "blocks");
        refused!(optimizer.set_rule(compact, Lion::default()), InvalidOption, "lion");
        let amsgrad = AdamW { amsgrad: true, ..AdamW::default() };
        refused!(optimizer.set_rule(GroupId::default(), amsgrad), InvalidOption, "max_exp_avg_sq");
        let now = all_kernels();
        let linear = Decay::Linear { steps: 0, end_factor: 0.0 };
        for (options, word) in [
            (StepOptions { max_grad_norm: Some(0.0), ..now }, "max_grad_norm"),
            (StepOptions { max_grad_value: Some(f64::NAN), ..now }, "max_grad_value"),
            (StepOptions { grad_scale: f64::INFINITY, ..now }, "grad_scale"),
            (StepOptions { lr_scale: -1.0, ..now }, "lr_scale"),
            (StepOptions { ema_decay: Some(1.5), ..now }, "ema_decay"),
            (StepOptions { loss_scale: Some(LossScale::Fixed(2.0)), ..now }, "loss_scale"),
            (StepOptions { schedule: Schedule { warmup_steps: 0, decay: linear }, ..now }, "steps"),
        ] {
            refused!(optimizer.set_options(options), InvalidOption, word);
        }

        refused!(optimizer.resize(&[id, id], &[0]), DuplicateTensor, "t0");
        refused!(optimizer.resize(&[id, longer], &[0]), WrongLength, "t1");
        refused!(optimizer.resize(&[scalar], &[0]), InvalidTensor, "t2");
        refused!(optimizer.resize(&[id, blocks], &[0]), InvalidTensor, "blocks", "int8");

        refused!(optimizer.resize(&[id, no_tensor], &[0]), UnknownId);
        refused!(optimizer.set_lr(no_group, 1.0), UnknownId, "group");
        refused!(optimizer.set_frozen(no_tensor, true), UnknownId, "tensor");
        refused!(optimizer.write_mask(no_tensor, None), UnknownId);
        refused!(optimizer.set_column_rates(no_tensor, None), UnknownId);
        refused!(optimizer.write_grads(no_tensor, &[]), UnknownId);
        refused!(optimizer.read_weights(no_tensor), UnknownId);
        refused!(optimizer.read_state(no_tensor), UnknownId);
        refused!(optimizer.read_average(no_tensor), UnknownId);

        assert_eq!(optimizer.description(), &description);
        let mut undisturbed = trained(new(description), 1);
        for optimizer in [&mut optimizer, &mut undisturbed] {
            optimizer.write_grads(id, &[1.0; 6]).unwrap();
            optimizer.step().unwrap();
        }
        Snapshot::of(&optimizer).assert_within(&Snapshot::of(&undisturbed), ());
        assert_eq!(optimizer.report().unwrap(), undisturbed.report().unwrap());
    }

    fn growing_past_the_limit_or_keeping_an_old_mask_is_refused(new) {
        let (description, [id]) = describe(AdamW::default(), StepOptions::default(), [&[2, 1 << 16]]);
        let mut optimizer = trained(new(description), 1);
        let before = Snapshot::of(&optimizer);
        refused!(optimizer.resize(&[id], &vec![0; 1 << 16]), TooLarge, "t0");
        before.assert_within(&Snapshot::of(&optimizer), ());
        refused!(optimizer.read_average(id), InvalidTensor, "ema_decay");

        optimizer.resize(&[id], &[0, 1, 1]).unwrap();
        refused!(optimizer.step(), InvalidTensor, "t0", "mask");
        optimizer.write_mask(id, None).unwrap();
        optimizer.step().unwrap();
        assert_eq!(optimizer.report().unwrap().applied_steps, 2);
    }
}

/// Two borrowed tensors, `a` and `b`, and an owned one, each of two elements.
fn lending() -> (Description, [TensorId; 3]) {
    let mut description = Description::new(Sgd { lr: 1.0, ..Sgd::default() });
    let ids = [("a", Storage::Borrowed), ("b", Storage::Borrowed), ("owned", Storage::Owned)]
        .map(|(name, storage)| description.add_tensor(Tensor::new(name, [2]).storage(storage)));
    (description, ids)
}

#[test]
fn a_bad_range_is_refused_before_anything_is_recorded() {
    let (description, [a, b, owned]) = lending();
    let mut optimizer = GpuOptimizer::new(gpu(), description).unwrap();
    let pool = upload(gpu(), &[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]);
    let at = |offset| BufferRange::new(&pool.buffer, offset, 8);
    let only = |usage| BufferRange::whole(&empty_buffer(gpu(), 8, usage));

    refused!(optimizer.bind_weights(a, only(Usage::COPY_DST)), InvalidTensor, "\"a\"", "STORAGE");
    refused!(optimizer.bind_weights(a, at(2)), InvalidTensor, "multiple of 4");
    refused!(optimizer.bind_weights(a, at(28)), InvalidTensor, "past the end");
    refused!(optimizer.bind_grads(a, Some(at(u64::MAX - 3))), InvalidTensor, "past the end");
    refused!(optimizer.bind_grads(a, Some(pool.clone())), WrongLength, "\"a\"", "gradients");
    refused!(optimizer.bind_mask(a, Some(pool.clone())), WrongLength, "mask");
    refused!(optimizer.bind_weights(owned, at(0)), InvalidTensor, "owned", "Storage");
    let its_own = optimizer.weight_ranges(owned).unwrap().remove(0);
    refused!(optimizer.bind_weights(a, its_own), InvalidTensor, "belongs to this optimizer");
    refused!(
        optimizer.resize_rows(&[a], &BufferRange::new(&pool.buffer, 0, 6)),
        WrongLength,
        "origins"
    );
    refused!(optimizer.resize_rows(&[a], &only(Usage::COPY_SRC)), InvalidTensor, "STORAGE");
    refused!(optimizer.read_weights(a), InvalidTensor, "none are bound");
    optimizer.bind_weights(b, only(Usage::STORAGE)).unwrap();
    refused!(optimizer.read_weights(b), InvalidTensor, "COPY_SRC");
    refused!(optimizer.write_weights(b, &[0.0; 2]), InvalidTensor, "COPY_DST");

    submit(gpu(), |encoder| {
        optimizer.bind_grads(a, Some(at(8))).unwrap();
        refused!(optimizer.record(encoder), InvalidTensor, "\"a\"", "weights");
        optimizer.bind_weights(a, at(4)).unwrap();
        refused!(optimizer.record(encoder), Overlap, "weights of tensor \"a\"", "gradients");
        optimizer.bind_weights(a, at(0)).unwrap();
        optimizer.bind_weights(b, at(0)).unwrap();
        refused!(optimizer.record(encoder), Overlap, "\"a\"", "\"b\"");
        optimizer.bind_weights(b, at(16)).unwrap();
        optimizer.bind_mask(a, Some(at(24))).unwrap();
        refused!(optimizer.record(encoder), InvalidTensor, "mask");
        optimizer.bind_mask(a, None).unwrap();
        optimizer.bind_mask(owned, Some(at(4))).unwrap();
        refused!(optimizer.record(encoder), Overlap, "mask");
        optimizer.bind_mask(owned, None).unwrap();
        optimizer.record(encoder).unwrap();
    });
    assert_eq!(download::<f32>(gpu(), &pool), [-2.0, -2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]);
    assert_eq!(optimizer.report().unwrap().applied_steps, 1);

    optimizer.resize(&[a], &[0, 1, 1]).unwrap();
    refused!(optimizer.step(), InvalidTensor, "\"a\"", "resized");
}

#[test]
fn a_bad_slice_is_refused_before_any_is_touched() {
    let (description, [a, b, owned]) = lending();
    let mut optimizer = CpuOptimizer::new(description).unwrap();
    let mut weights = [1.0_f32; 2];
    let mut step = |bad: Lent| {
        let mut grads = [1.0_f32; 2];
        optimizer.step_lent([Lent::new(a).weights(&mut weights).grads(&mut grads), bad])
    };
    refused!(step(Lent::new(a)), DuplicateTensor, "\"a\"");
    refused!(step(Lent::new(foreign_ids().0)), UnknownId);
    refused!(step(Lent::new(b).weights(&mut [0_f32; 3])), WrongLength, "\"b\"");
    refused!(step(Lent::new(b).weights(&mut [half::f16::ONE; 2])), InvalidTensor, "f16");
    refused!(step(Lent::new(b).grads(&mut [0_f32; 2])), InvalidTensor, "weights");
    refused!(step(Lent::new(owned).grads(&mut [0_f32; 2])), InvalidTensor, "Storage");
    refused!(step(Lent::new(owned).mask(&[1])), WrongLength, "mask");
    refused!(optimizer.read_weights(a), InvalidTensor, "borrowed");
    assert_eq!((weights, optimizer.report().unwrap().applied_steps), ([1.0; 2], 0));
}

#[test]
fn what_a_device_cannot_run_is_refused() {
    for (threads, rounds, word) in
        [(12, 1, "threads"), (512, 1, "threads"), (8, 0, "rounds"), (8, 33, "rounds")]
    {
        refused!(gpu().clone().with_shape(KernelShape { threads, rounds }), InvalidOption, word);
    }
    let many = (0..1000).map(|index| Tensor::new(index.to_string(), [1]));
    refused!(GpuOptimizer::new(cramped_gpu(), with_tensors(many)), TooLarge, "binding");
}
