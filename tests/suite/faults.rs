//! Faults give typed errors, limits hold, and optimizers get along with threads and each other.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::{io, thread};

use fusestep::*;

use crate::support::{gpu, gpu_with, on_both};

fn describe(rule: impl Into<Group>, shape: &[usize]) -> (Description, TensorId) {
    let mut description = Description::new(rule);
    let id = description.add_tensor(Tensor::new("w", shape));
    (description, id)
}

fn buffer(gpu: &Gpu, size: u64) -> wgpu::Buffer {
    let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC;
    let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
    gpu.device().create_buffer(&descriptor)
}

#[track_caller]
fn assert_lost<T: std::fmt::Debug>(result: Result<T>) {
    assert!(matches!(result, Err(Error::DeviceLost(_))), "{result:?}");
}

fn every_call_reports_the_loss(gpu: &Gpu) {
    let (description, id) = describe(Adam::default(), &[4]);
    let new = || GpuOptimizer::new(gpu, description.clone());
    let encoder = || gpu.device().create_command_encoder(&Default::default());
    let (mut warm, cold) = (new().unwrap(), new().unwrap());
    let (state, mut bytes) = (warm.read_state(id).unwrap(), Vec::new());
    warm.save_to(&mut bytes, Weights::Owned).unwrap();
    let checkpoint = Checkpoint::from_bytes(bytes).unwrap();
    let origins = BufferRange::new(&buffer(gpu, 8), 0, 8);
    // Enough that the next step first waits for an old one.
    (0..70).for_each(|_| warm.step().unwrap());
    let mut unsubmitted = encoder();
    let mut pending = warm.record_report(&mut unsubmitted).unwrap();

    gpu.device().destroy();
    // The second optimizer finds the buffers released, and has nothing built.
    for mut optimizer in [warm, cold] {
        assert_lost(optimizer.record(&mut encoder()));
        assert_lost(optimizer.record_report(&mut encoder()));
        assert_lost(optimizer.dispatches());
        assert_lost(optimizer.write_weights(id, &[1.0; 4]));
        assert_lost(optimizer.write_grads(id, &[1.0; 4]));
        assert_lost(optimizer.write_state(id, &state));
        assert_lost(optimizer.write_mask(id, Some(&[1; 4])));
        assert_lost(optimizer.step());
        assert_lost(optimizer.step());
        assert_lost(optimizer.read_weights(id));
        assert_lost(optimizer.read_state(id));
        assert_lost(optimizer.report());
        assert_lost(optimizer.resize_rows(&[id], &origins));
        assert_lost(optimizer.save_to(io::sink(), Weights::Owned));
        assert_lost(optimizer.load_from(&checkpoint, LoadOptions::default()));
        assert_lost(optimizer.wait());
        assert_lost(pending.try_read());
        assert_lost(new());
        assert_lost(Gpu::from_device(gpu.device(), gpu.queue()));
    }
}

#[test]
fn an_opened_device_that_is_destroyed_is_reported_by_every_call() {
    every_call_reports_the_loss(&Gpu::open().unwrap());
}

#[test]
fn so_is_a_borrowed_one_whose_handlers_stay_the_callers() {
    let gpu = gpu_with(wgpu::Limits::default());
    let [told, disturbed] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
    let (tell, disturb) = (told.clone(), disturbed.clone());
    gpu.device().set_device_lost_callback(move |_, _| tell.store(true, Ordering::SeqCst));
    gpu.device().on_uncaptured_error(Arc::new(move |_| disturb.store(true, Ordering::SeqCst)));
    let scope = gpu.device().push_error_scope(wgpu::ErrorFilter::Validation);
    every_call_reports_the_loss(&gpu);
    assert!(pollster::block_on(scope.pop()).is_none());
    // wgpu tells of the loss only in a poll that finds the queue empty.
    gpu.device().poll(wgpu::PollType::wait_indefinitely()).unwrap();
    assert!(told.load(Ordering::SeqCst));
    assert!(!disturbed.load(Ordering::SeqCst));
}

#[test]
fn a_device_destroyed_by_another_thread_ends_a_run_with_an_error() {
    let mut random = fastrand::Rng::with_seed(9);
    for _ in 0..10 {
        let gpu = gpu_with(wgpu::Limits::default());
        let (description, id) = describe(Sgd::default(), &[5000]);
        let mut optimizer = GpuOptimizer::new(&gpu, description).unwrap();
        optimizer.step().unwrap();
        // wgpu's own `destroy` panics while another thread is reading a mapped buffer.
        let mapping = Arc::new(Mutex::new(()));
        let saving = mapping.clone();
        let run = thread::spawn(move || -> Result<()> {
            loop {
                optimizer.write_grads(id, &[1.0; 5000])?;
                optimizer.step()?;
                optimizer.wait()?;
                let _saving = saving.lock().unwrap();
                optimizer.save_to(io::sink(), Weights::Owned)?;
            }
        });
        thread::sleep(std::time::Duration::from_micros(random.u64(..20_000)));
        let not_saving = mapping.lock().unwrap();
        gpu.device().destroy();
        drop(not_saving);
        let _ = gpu.device().poll(wgpu::PollType::wait_indefinitely());
        assert_lost(run.join().unwrap());
    }
}

#[test]
fn a_destroyed_buffer_fails_reads_and_steps_but_not_the_optimizer() {
    let mut description = Description::new(Sgd::default());
    let id = description.add_tensor(Tensor::new("w", [4]).storage(Storage::BorrowedGrads));
    let mut optimizer = GpuOptimizer::new(gpu(), description).unwrap();
    let [doomed, spare] = [(); 2].map(|()| BufferRange::new(&buffer(gpu(), 16), 0, 16));
    optimizer.bind_grads(id, Some(doomed.clone())).unwrap();
    optimizer.step().unwrap();
    doomed.buffer.destroy();
    for error in [optimizer.read_grads(id).unwrap_err(), optimizer.step().unwrap_err()] {
        assert!(matches!(error, Error::Device { .. }), "{error}");
        assert!(error.to_string().contains("destroyed"), "{error}");
    }
    optimizer.bind_grads(id, Some(spare)).unwrap();
    optimizer.step().unwrap();
    assert_eq!(optimizer.report().unwrap().applied_steps, 2);
}

/// Whether this is a process of the test's own. If not, runs one after the shell's `setup`.
#[cfg(target_os = "linux")]
pub fn in_own_process(setup: &str) -> bool {
    const MARK: &str = "FUSESTEP_TEST_OWN_PROCESS";
    if std::env::var_os(MARK).is_some() {
        return true;
    }
    let mut command = crate::support::limited(setup, std::env::current_exe().unwrap());
    let command = command.args([thread::current().name().unwrap(), "--exact"]).env(MARK, "1");
    let text = String::from_utf8(command.output().unwrap().stdout).unwrap();
    assert!(text.contains("ok. 1 passed"), "{text}");
    false
}

#[test]
#[cfg(target_os = "linux")]
fn no_device_is_an_error() {
    if in_own_process("export WGPU_BACKEND=vulkan VK_DRIVER_FILES=/none VK_ICD_FILENAMES=/none") {
        let Err(Error::NoDevice(cause)) = Gpu::open() else { panic!("a device opened") };
        assert!(cause.contains("loader is there, but a GPU's Vulkan driver is missing"), "{cause}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_failed_allocation_is_an_error_and_the_device_lives_on() {
    if in_own_process("ulimit -v 67108864") {
        let (mut huge, _) = describe(Adam::default(), &[1]);
        for index in 0..100 {
            huge.add_tensor(Tensor::new(index.to_string(), [1 << 31]));
        }
        assert!(matches!(CpuOptimizer::new(huge.clone()), Err(Error::OutOfMemory { .. })));
        assert!(matches!(GpuOptimizer::new(gpu(), huge), Err(Error::OutOfMemory { .. })));
        let mut small = GpuOptimizer::new(gpu(), describe(Adam::default(), &[1]).0).unwrap();
        small.step().unwrap();
        assert_eq!(small.report().unwrap().applied_steps, 1);
    }
}

on_both! {
    fn input_past_a_limit_is_refused(new) {
        let plain = || Description::new(Sgd::default());
        let many = |count: u64, len: u64| {
            let mut description = plain();
            for index in 0..count {
                description.add_tensor(Tensor::new(index.to_string(), [len as usize]));
            }
            description
        };
        let mut long_name = plain();
        long_name.add_tensor(Tensor::new("n".repeat(limits::MAX_NAME_BYTES as usize + 1), [1]));
        for description in [
            many(1, limits::MAX_TENSOR_ELEMENTS + 1),
            many(limits::MAX_TENSORS + 1, 0),
            many(129, 1 << 31),
            long_name,
            describe(Sgd::default(), &[1; 33]).0,
            // Products that wrap to zero in 32 and in 64 bits.
            describe(Sgd::default(), &[1 << 16; 2]).0,
            describe(Sgd::default(), &[1 << 16; 4]).0,
        ] {
            assert!(matches!(new(description), Err(Error::TooLarge { .. })));
        }
    }

    fn step_counts_pass_the_sign_bit_and_stop_at_the_top(new) {
        for start in [i32::MAX as u32 - 1, limits::MAX_STEPS - 1] {
            let (description, id) = describe(Adam { lr: 0.5, ..Adam::default() }, &[1]);
            let mut optimizer = new(description).unwrap();
            let arrays = ["exp_avg", "exp_avg_sq"].map(|name| (name.into(), vec![1.0])).into();
            optimizer.write_state(id, &State { step: start, arrays }).unwrap();
            optimizer.write_grads(id, &[1.0]).unwrap();
            (0..3).for_each(|_| optimizer.step().unwrap());
            assert_eq!(optimizer.read_state(id).unwrap().step, start.saturating_add(3));
            assert!((optimizer.read_weights(id).unwrap()[0] + 1.5).abs() < 1e-6);
        }
    }

    fn optimizers_move_between_threads_and_share_a_device(new) {
        let runs = [1.0_f32, 2.0, 3.0].map(|grad| {
            let (description, id) = describe(Sgd { lr: 1.0, ..Sgd::default() }, &[300]);
            let mut optimizer = new(description).unwrap();
            optimizer.step().unwrap();
            thread::spawn(move || {
                for step in 1..=30 {
                    optimizer.write_grads(id, &[grad; 300]).unwrap();
                    optimizer.step().unwrap();
                    assert_eq!(optimizer.read_weights(id).unwrap(), [-grad * step as f32; 300]);
                }
                optimizer
            })
        });
        for run in runs {
            assert_eq!(run.join().unwrap().report().unwrap().applied_steps, 31);
        }
    }
}
