//! What a host program does with its own device and buffers.

use std::sync::LazyLock;

use fusestep::half::{bf16, f16};
use fusestep::wgpu::util::DeviceExt;
use fusestep::wgpu::{self, BufferUsages as Usage};
use fusestep::{BufferRange, Format, Gpu};

use crate::support::gpu_with;

/// The most bytes in a binding of [`cramped_gpu`].
pub const SMALL_BINDING: u64 = 32 << 10;

/// A shared device on which small tensors already outgrow a binding.
pub fn cramped_gpu() -> &'static Gpu {
    static GPU: LazyLock<Gpu> = LazyLock::new(|| {
        gpu_with(wgpu::Limits {
            max_storage_buffer_binding_size: SMALL_BINDING,
            ..Default::default()
        })
    });
    &GPU
}

pub fn empty_buffer(gpu: &Gpu, size: u64, usage: Usage) -> wgpu::Buffer {
    let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
    gpu.device().create_buffer(&descriptor)
}

/// All of a new buffer that holds `values`.
pub fn upload<T: bytemuck::Pod>(gpu: &Gpu, values: &[T]) -> BufferRange {
    BufferRange::whole(&gpu.device().create_buffer_init(&wgpu::util::BufferInitDescriptor {
        label: None,
        contents: bytemuck::cast_slice(values),
        usage: Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST,
    }))
}

pub fn submit<T>(gpu: &Gpu, record: impl FnOnce(&mut wgpu::CommandEncoder) -> T) -> T {
    let mut encoder = gpu.device().create_command_encoder(&Default::default());
    let result = record(&mut encoder);
    gpu.queue().submit([encoder.finish()]);
    result
}

pub fn copy(encoder: &mut wgpu::CommandEncoder, from: &BufferRange, to: &BufferRange) {
    encoder.copy_buffer_to_buffer(&from.buffer, from.offset, &to.buffer, to.offset, from.size);
}

pub fn download<T: bytemuck::Pod>(gpu: &Gpu, range: &BufferRange) -> Vec<T> {
    let staging = empty_buffer(gpu, range.size, Usage::MAP_READ | Usage::COPY_DST);
    submit(gpu, |encoder| copy(encoder, range, &BufferRange::whole(&staging)));
    // Another test's poll may be the one that runs the callback.
    let (sender, mapped) = std::sync::mpsc::channel();
    staging.map_async(wgpu::MapMode::Read, .., move |result| sender.send(result).unwrap());
    gpu.device().poll(wgpu::PollType::wait_indefinitely()).unwrap();
    mapped.recv().unwrap().unwrap();
    bytemuck::pod_collect_to_vec(&staging.get_mapped_range(..).unwrap()[..])
}

/// Records one workgroup of `source`'s only entry point, with `ranges` bound in order.
pub fn run_kernel(
    gpu: &Gpu,
    encoder: &mut wgpu::CommandEncoder,
    source: &str,
    ranges: &[&BufferRange],
) {
    let device = gpu.device();
    let source = wgpu::ShaderSource::Wgsl(source.into());
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });
    let entries: Vec<_> = (0..)
        .zip(ranges)
        .map(|(binding, range)| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(range.binding()),
        })
        .collect();
    let layout = &pipeline.get_bind_group_layout(0);
    let descriptor = wgpu::BindGroupDescriptor { label: None, layout, entries: &entries };
    let mut pass = encoder.begin_compute_pass(&Default::default());
    pass.set_pipeline(&pipeline);
    pass.set_bind_group(0, &device.create_bind_group(&descriptor), &[]);
    pass.dispatch_workgroups(1, 1, 1);
}

/// `values` as they lie in memory, rounded to nearest.
pub fn stored(format: Format, values: &[f32]) -> Vec<u8> {
    let values = values.iter().copied();
    match format {
        Format::F32 => values.flat_map(f32::to_le_bytes).collect(),
        Format::Bf16 => values.map(bf16::from_f32).flat_map(bf16::to_le_bytes).collect(),
        Format::F16 => values.map(f16::from_f32).flat_map(f16::to_le_bytes).collect(),
    }
}
