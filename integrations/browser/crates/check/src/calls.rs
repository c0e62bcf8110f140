//! Checks on the calls besides `step`.

use anyhow::{Result, ensure};
use fusestep::{
    BufferRange, Checkpoint, Description, ExportOptions, FRESH_ROW, Gpu, GpuOptimizer, LoadOptions,
    PendingReport, Precision, Report, Sgd, Tensor, Weights, WeightsFile, wgpu,
};

use crate::pair::Pair;
use crate::{milliseconds, pause};

/// Frozen from the start, so that its average is begun by a kernel of its own.
pub async fn frozen(gpu: &Gpu) -> Result<String> {
    let mut pair = Pair::new(gpu, Precision::default()).await?;
    for frozen in [true, false] {
        pair.optimizer.set_frozen(pair.matrix, frozen)?;
        pair.reference.set_frozen(pair.matrix, frozen)?;
        pair.steps(3)?;
    }
    pair.judge().await
}

pub async fn resize(gpu: &Gpu, precision: Precision) -> Result<String> {
    let kept = (0..Pair::ROWS as u32).rev().step_by(2);
    let origins: Vec<u32> = kept.clone().chain([FRESH_ROW; 3]).chain(kept).collect();
    let mut pair = Pair::new(gpu, precision).await?;
    pair.steps(3)?;
    pair.optimizer.resize_rows_async(&[pair.matrix], &upload(gpu, &origins)).await?;
    pair.reference.resize_rows(&[pair.matrix], &origins)?;
    pair.steps(3)?;
    pair.judge().await
}

/// A run that moves to a new optimizer midway must end in the same bytes as one that does not.
pub async fn checkpoint(gpu: &Gpu, precision: Precision) -> Result<String> {
    let mut unbroken = Pair::new(gpu, precision).await?;
    unbroken.steps(10)?;

    let mut resumed = Pair::new(gpu, precision).await?;
    resumed.steps(5)?;
    let checkpoint = Checkpoint::from_bytes(saved(&resumed.optimizer).await?)?;
    resumed.optimizer = GpuOptimizer::new_async(gpu, checkpoint.description().clone()).await?;
    resumed.optimizer.load_from_async(&checkpoint, LoadOptions::default()).await?;
    resumed.steps(5)?;

    let same = saved(&resumed.optimizer).await? == saved(&unbroken.optimizer).await?;
    ensure!(same, "the resumed run differs from the unbroken one");
    Ok(format!("resumes exactly; {}", resumed.judge().await?))
}

/// Weights that are exported and loaded into a new optimizer must come back the same.
pub async fn weights(gpu: &Gpu) -> Result<String> {
    let mut pair = Pair::new(gpu, Precision::BF16).await?;
    pair.steps(3)?;
    let mut bytes = Vec::new();
    pair.optimizer.export_weights_to_async(&mut bytes, ExportOptions::default()).await?;
    let mut fresh = GpuOptimizer::new_async(gpu, pair.optimizer.description().clone()).await?;
    fresh.load_weights_from(&WeightsFile::from_bytes(&bytes)?)?;
    let expected = pair.optimizer.read_weights_async(pair.matrix).await?;
    ensure!(fresh.read_weights_async(pair.matrix).await? == expected, "the weights have changed");
    Ok(format!("{} bytes come back the same", bytes.len()))
}

async fn saved(optimizer: &GpuOptimizer) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    optimizer.save_to_async(&mut bytes, Weights::Owned).await?;
    Ok(bytes)
}

/// Three steps with their own rates and reports, in one encoder.
pub async fn record(gpu: &Gpu) -> Result<String> {
    let mut pair = Pair::new(gpu, Precision::default()).await?;
    let mut encoder = gpu.device().create_command_encoder(&Default::default());
    let mut reports = Vec::new();
    for lr in [0.01, 0.03, 0.02] {
        pair.optimizer.set_lr(Default::default(), lr)?;
        pair.optimizer.record(&mut encoder)?;
        pair.reference.set_lr(Default::default(), lr)?;
        pair.reference.step()?;
        reports.push((pair.optimizer.record_report(&mut encoder)?, pair.reference.report()?));
    }
    gpu.queue().submit([encoder.finish()]);
    for (pending, expected) in reports {
        let got = arrival(pending).await?;
        let norms = got.grad_norm.zip(expected.grad_norm);
        ensure!(
            (got.applied_steps, got.lr) == (expected.applied_steps, expected.lr)
                && norms.is_some_and(|(got, expected)| (got / expected - 1.0).abs() < 1e-5),
            "got {got:?}, expected {expected:?}"
        );
    }
    pair.judge().await
}

async fn arrival(mut pending: PendingReport) -> Result<Report> {
    let deadline = milliseconds() + 60_000.0;
    loop {
        if let Some(report) = pending.try_read()? {
            return Ok(report);
        }
        ensure!(milliseconds() < deadline, "a report did not arrive within a minute");
        pause().await;
    }
}

/// More steps and more uploaded bytes than a native program queues before it waits.
pub async fn backlog(gpu: &Gpu) -> Result<String> {
    const ELEMENTS: usize = 10 << 20;
    let mut pair = Pair::new(gpu, Precision::default()).await?;
    pair.steps(100)?;

    let mut description = Description::new(Sgd::default());
    let id = description.add_tensor(Tensor::new("large", [ELEMENTS]));
    let mut large = GpuOptimizer::new_async(gpu, description).await?;
    // An odd period, so that a piece in the wrong place shows.
    let grads = &[1.0, 2.0, 3.0].repeat(ELEMENTS.div_ceil(3))[..ELEMENTS];
    large.write_grads(id, grads)?;
    let read = large.read_grads_async(id).await?;
    let bytes = bytemuck::cast_slice::<f32, u8>;
    ensure!(bytes(&read) == bytes(grads), "the upload came back changed");
    pair.judge().await
}

/// A browser cannot wait, so each must fail with advice, and change nothing.
pub async fn blocking(gpu: &Gpu) -> Result<String> {
    let mut pair = Pair::new(gpu, Precision::default()).await?;
    let start = Checkpoint::from_bytes(saved(&pair.optimizer).await?)?;
    pair.steps(1)?;
    let Pair { optimizer, reference, matrix, .. } = &mut pair;
    let outcomes = [
        ("open", Gpu::open().err()),
        ("new", GpuOptimizer::new(gpu, optimizer.description().clone()).err()),
        ("wait", optimizer.wait().err()),
        ("report", optimizer.report().err()),
        ("read_weights", optimizer.read_weights(*matrix).err()),
        ("read_state", optimizer.read_state(*matrix).err()),
        ("compare", fusestep::compare(optimizer, reference).err()),
        ("save_to", optimizer.save_to(Vec::new(), Weights::Owned).err()),
        ("load_from", optimizer.load_from(&start, LoadOptions::default()).err()),
        ("export_weights_to", optimizer.export_weights_to(Vec::new(), Default::default()).err()),
        ("resize_rows", optimizer.resize_rows(&[*matrix], &upload(gpu, &[0])).err()),
    ];
    for (call, error) in &outcomes {
        let advises = error.as_ref().is_some_and(|error| error.to_string().contains("`_async`"));
        ensure!(advises, "`{call}` gave {error:?}");
    }
    pair.steps(1)?;
    pair.judge().await?;
    Ok(format!("{} calls refuse, and name their async form", outcomes.len()))
}

fn upload(gpu: &Gpu, words: &[u32]) -> BufferRange {
    let buffer = gpu.device().create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: size_of_val(words) as u64,
        usage: wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_DST,
        mapped_at_creation: false,
    });
    gpu.queue().write_buffer(&buffer, 0, bytemuck::cast_slice(words));
    BufferRange::whole(&buffer)
}
