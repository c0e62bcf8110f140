//! Results do not depend on how tensors are cut into bindings, workgroups or threads, and the
//! cutting costs few dispatches and little memory.

use fusestep::*;

use crate::buffers::{SMALL_BINDING, cramped_gpu, upload};
use crate::runs::*;
use crate::support::{gpu, gpu_with, on_both};

/// Dense and masked tensors, most of them larger than a [`SMALL_BINDING`].
fn mixed(precision: Precision) -> Description {
    let row_len = if precision.state == StateFormat::Int8 { 32 } else { 3 };
    let group = Group::new(AdamW { lr: 0.05, ..AdamW::default() }).precision(precision);
    describe(group, all_kernels(), [&[5], &[70_001], &[40_000 / row_len, row_len], &[8192], &[33]])
        .0
}

#[track_caller]
fn assert_same_run<B: Backend>(a: &Optimizer<B>, b: &Optimizer<B>, context: impl std::fmt::Debug) {
    Snapshot::of(a).assert_within(&Snapshot::of(b), context);
    let [a, b] = [a, b].map(|optimizer| optimizer.report().unwrap().grad_norm.unwrap());
    assert_close(a, b, 1e-6);
}

#[test]
fn tensors_split_across_bindings_equal_whole_ones() {
    for precision in PRECISIONS {
        let split = trained(GpuOptimizer::new(cramped_gpu(), mixed(precision)), 3);
        assert_same_run(&split, &trained(GpuOptimizer::new(gpu(), mixed(precision)), 3), precision);
        let ranges = split.weight_ranges(tensors(&split)[1].0).unwrap();
        assert!(ranges.len() > 4 && ranges.iter().all(|range| range.size <= SMALL_BINDING));
    }
}

#[test]
fn kernel_shapes_agree() {
    for (threads, rounds, precisions) in [
        (256, 4, &PRECISIONS[..]),
        (64, 3, &[Precision::COMPACT]),
        (256, 32, &[Precision::COMPACT]),
        (8, 32, &[Precision::COMPACT]),
        (16, 1, &[Precision::BF16]),
    ] {
        let shaped = gpu().clone().with_shape(KernelShape { threads, rounds }).unwrap();
        for &precision in precisions {
            let [a, b] =
                [&shaped, gpu()].map(|gpu| trained(GpuOptimizer::new(gpu, mixed(precision)), 3));
            assert_same_run(&a, &b, (threads, rounds, precision));
        }
    }
}

#[test]
fn a_dispatch_may_pass_65535_workgroups() {
    let narrow = gpu().clone().with_shape(KernelShape { threads: 8, rounds: 1 }).unwrap();
    let options = StepOptions { max_grad_norm: Some(100.0), ..StepOptions::default() };
    let rule = Momentum { lr: 1.0, ..Momentum::default() };
    // An odd number of workgroups, of 32 elements each, leaves one over in a grid of two rows.
    let (description, _) = describe(rule, options, [&[65_537 * 32 + 5], &[7]]);
    let optimizer = trained(GpuOptimizer::new(&narrow, description.clone()), 1);
    assert_matches(&optimizer, &trained(Reference::new(description), 1));
}

#[test]
fn the_thread_count_changes_no_bit() {
    for precision in PRECISIONS {
        let mut description = mixed(precision);
        description.options.max_grad_norm = Some(1.0);
        let [one, five] = [1, 5].map(|threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| trained(CpuOptimizer::new(description.clone()), 3))
        });
        assert_same_run(&one, &five, precision);
        assert_eq!(one.report().unwrap(), five.report().unwrap());
    }
}

/// The shapes of GPT-2. Its memory is never touched, which keeps it cheap.
fn gpt2(precision: Precision) -> Description {
    const WIDTH: usize = 768;
    let mut sizes = vec![50_257 * WIDTH, 1024 * WIDTH, WIDTH, WIDTH];
    for _layer in 0..12 {
        sizes.extend([WIDTH; 4]);
        for (inputs, outputs) in [(1, 3), (1, 1), (1, 4), (4, 1)] {
            sizes.extend([inputs * WIDTH * outputs * WIDTH, outputs * WIDTH]);
        }
    }
    let description = flat(precision, &sizes);
    assert_eq!((sizes.len(), description.elements()), (148, 124_439_808));
    description
}

fn flat(precision: Precision, sizes: &[usize]) -> Description {
    let mut description = Description::new(Group::new(AdamW::default()).precision(precision));
    for (index, &size) in sizes.iter().enumerate() {
        description.add_tensor(Tensor::new(index.to_string(), [size]));
    }
    description
}

#[test]
fn dispatches_grow_with_bytes_and_not_with_tensors() {
    for (description, most) in [(gpt2(F32), 10), (flat(F32, &[1024; 1000]), 3)] {
        let dispatches = GpuOptimizer::new(gpu(), description).unwrap().dispatches().unwrap();
        assert!((3..=most).contains(&dispatches), "{dispatches}");
    }
}

/// Tensors of 16 elements, each with a buffer for its gradients, and for its weights if borrowed.
fn in_separate_buffers(
    gpu: &Gpu,
    count: usize,
    storage: Storage,
    options: StepOptions,
) -> GpuOptimizer {
    let (mut description, []) = describe(AdamW::default(), options, []);
    for index in 0..count {
        description.add_tensor(Tensor::new(index.to_string(), [16]).storage(storage));
    }
    let mut optimizer = GpuOptimizer::new(gpu, description).unwrap();
    for (id, _) in tensors(&optimizer).into_iter().filter(|_| storage != Storage::Owned) {
        optimizer.bind_grads(id, Some(upload(gpu, &[0; 16]))).unwrap();
        if storage == Storage::Borrowed {
            optimizer.bind_weights(id, upload(gpu, &[0; 16])).unwrap();
        }
    }
    optimizer
}

#[test]
fn separate_buffers_share_dispatches() {
    let roomy = gpu_with(wgpu::Limits {
        max_storage_buffers_per_shader_stage: 32,
        max_buffers_and_acceleration_structures_per_shader_stage: 34,
        ..Default::default()
    });
    let (bare, measured) =
        (StepOptions::default(), StepOptions { skip_non_finite: true, ..Default::default() });
    for (gpu, storage, options, dispatches) in [
        (&roomy, Storage::Borrowed, bare, 74),
        (&roomy, Storage::Borrowed, measured, 108),
        (&roomy, Storage::BorrowedGrads, bare, 40),
        (gpu(), Storage::Borrowed, bare, 502),
    ] {
        let mut separate = trained(Ok(in_separate_buffers(gpu, 1000, storage, options)), 1);
        assert_eq!(separate.dispatches().unwrap(), dispatches);
        let owned = trained(Ok(in_separate_buffers(gpu, 1000, Storage::Owned, options)), 1);
        let ids: Vec<_> = owned.description().tensors().map(|(id, _)| id).collect();
        assert_same(
            &separate.read_weights(&ids).unwrap(),
            &owned.read_weights(&ids).unwrap(),
            storage,
        );
        assert_same(&separate.read_state(&ids).unwrap(), &owned.read_state(&ids).unwrap(), storage);
    }
}

on_both! {
    fn memory_stays_near_what_the_arrays_need(new) {
        for (precision, bytes) in [(F32, 16.0..=16.0 * 1.02), (Precision::COMPACT, 6.0..=6.25)] {
            let mut optimizer = new(gpt2(precision)).unwrap();
            optimizer.step().unwrap();
            let held = optimizer.held_bytes() as f64 / optimizer.description().elements() as f64;
            assert!(bytes.contains(&held), "{precision}: {held}");
        }
    }
}
