//! Submitting work to a wgpu device, and timing it by the host's clock and the device's.

use anyhow::Result;
use fusestep::{BufferRange, Gpu, wgpu};

use super::timing::wall_ms;

/// The most passes in one submit. wgpu makes two command buffers of each, and on Metal it gives
/// the device up at 4096.
pub const MAX_REPEATS: u32 = 1000;

/// The milliseconds of one repeat, among many in a submit.
#[derive(Clone, Copy)]
pub struct Times {
    /// From the submit until the device is done.
    pub run_ms: f64,
    /// Recording, which a training loop does while the device is busy with earlier work.
    pub host_ms: Option<f64>,
    /// By the device's timestamps.
    pub device_ms: Option<f64>,
}

pub fn wait(gpu: &Gpu) -> Result<()> {
    gpu.device().poll(wgpu::PollType::wait_indefinitely())?;
    Ok(())
}

/// Records, submits and waits.
pub fn complete(
    gpu: &Gpu,
    record: impl FnMut(&mut wgpu::CommandEncoder) -> Result<()>,
) -> Result<()> {
    time(gpu, 1, None, record).map(drop)
}

/// Calls `record` `repeats` times on one encoder, submits it and waits.
pub fn time(
    gpu: &Gpu,
    repeats: u32,
    clock: Option<&Timestamps>,
    mut record: impl FnMut(&mut wgpu::CommandEncoder) -> Result<()>,
) -> Result<Times> {
    let mut commands = None;
    let host_ms = wall_ms(|| {
        let mut encoder = gpu.device().create_command_encoder(&Default::default());
        clock.inspect(|clock| clock.stamp(&mut encoder, 0));
        (0..repeats).try_for_each(|_| record(&mut encoder))?;
        clock.inspect(|clock| clock.stamp(&mut encoder, 1));
        commands = Some(encoder.finish());
        Ok(())
    })?;
    let run_ms = wall_ms(|| {
        gpu.queue().submit(commands);
        wait(gpu)
    })?;
    let device_ms = clock.map(|clock| clock.elapsed_ms(gpu)).transpose()?.flatten();
    let each = |ms| ms / f64::from(repeats);
    Ok(Times { run_ms: each(run_ms), host_ms: Some(each(host_ms)), device_ms: device_ms.map(each) })
}

pub fn buffer(gpu: &Gpu, size: u64, usage: wgpu::BufferUsages) -> wgpu::Buffer {
    let label = Some("fusestep bench");
    gpu.device().create_buffer(&wgpu::BufferDescriptor {
        label,
        size,
        usage,
        mapped_at_creation: false,
    })
}

/// A shader with one entry point, and the bindings that it uses.
pub fn pipeline(gpu: &Gpu, source: &str) -> wgpu::ComputePipeline {
    let source = wgpu::ShaderSource::Wgsl(source.into());
    let label = Some("fusestep bench");
    gpu.device().create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: None,
        module: &gpu.device().create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    })
}

pub fn bind<'a>(
    gpu: &Gpu,
    pipeline: &wgpu::ComputePipeline,
    resources: impl IntoIterator<Item = wgpu::BindingResource<'a>>,
) -> wgpu::BindGroup {
    let entries: Vec<_> = (0..)
        .zip(resources)
        .map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource })
        .collect();
    let layout = &pipeline.get_bind_group_layout(0);
    gpu.device().create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout,
        entries: &entries,
    })
}

/// The device's own clock.
///
/// A timestamp between passes needs a further feature, so each gets a pass of its own. Metal
/// stamps zero for an empty pass, and may overlap passes that share no buffer. So the pass runs a
/// kernel that binds something which the timed work writes.
pub struct Timestamps {
    queries: wgpu::QuerySet,
    marker: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    resolved: wgpu::Buffer,
    readable: wgpu::Buffer,
}

const MARKER: &str = "
    @group(0) @binding(0) var<storage> written: u32;
    @compute @workgroup_size(1) fn mark() { _ = written; }";

impl Timestamps {
    /// `None` if the device has no clock.
    pub fn new(gpu: &Gpu, written: &BufferRange) -> Option<Self> {
        use wgpu::BufferUsages as Usage;
        let ty = wgpu::QueryType::Timestamp;
        gpu.device().features().contains(wgpu::Features::TIMESTAMP_QUERY).then(|| {
            let marker = pipeline(gpu, MARKER);
            Self {
                queries: gpu.device().create_query_set(&wgpu::QuerySetDescriptor {
                    label: None,
                    ty,
                    count: 2,
                }),
                bindings: bind(gpu, &marker, [wgpu::BindingResource::Buffer(written.binding())]),
                marker,
                resolved: buffer(gpu, 16, Usage::QUERY_RESOLVE | Usage::COPY_SRC),
                readable: buffer(gpu, 16, Usage::MAP_READ | Usage::COPY_DST),
            }
        })
    }

    fn stamp(&self, encoder: &mut wgpu::CommandEncoder, index: u32) {
        let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
            query_set: &self.queries,
            beginning_of_pass_write_index: None,
            end_of_pass_write_index: Some(index),
        });
        let mut pass = encoder
            .begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
        pass.set_pipeline(&self.marker);
        pass.set_bind_group(0, &self.bindings, &[]);
        pass.dispatch_workgroups(1, 1, 1);
    }

    /// The time between the stamps, unless the driver left one out. Reading them takes a submit of
    /// its own, which keeps its cost out of the timed one.
    fn elapsed_ms(&self, gpu: &Gpu) -> Result<Option<f64>> {
        complete(gpu, |encoder| {
            encoder.resolve_query_set(&self.queries, 0..2, &self.resolved, 0);
            encoder.copy_buffer_to_buffer(&self.resolved, 0, &self.readable, 0, 16);
            // A failed mapping surfaces when the range is taken.
            encoder.map_buffer_on_submit(&self.readable, wgpu::MapMode::Read, .., drop);
            Ok(())
        })?;
        let [start, end]: [u64; 2] =
            bytemuck::pod_read_unaligned(&self.readable.get_mapped_range(..)?);
        self.readable.unmap();
        let period_ms = f64::from(gpu.queue().get_timestamp_period()) / 1e6;
        Ok((0 < start && start < end).then(|| (end - start) as f64 * period_ms))
    }
}
