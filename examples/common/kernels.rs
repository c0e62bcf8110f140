//! Plain wgpu: buffers, compute pipelines and read-back. Your program has its own.

use std::collections::HashMap;

use anyhow::Result;
use bytemuck::Pod;
use fusestep::wgpu::{self, BufferBindingType, BufferUsages, util::DeviceExt};
use fusestep::{BufferRange, Gpu};

/// The workgroup size of every kernel.
const THREADS: u32 = 64;

/// The ways in which a shader can declare a buffer.
pub const UNIFORM: BufferBindingType = BufferBindingType::Uniform;
pub const READ: BufferBindingType = BufferBindingType::Storage { read_only: true };
pub const WRITE: BufferBindingType = BufferBindingType::Storage { read_only: false };

/// The entry points of one shader, which all take the same bind group.
pub struct Kernels {
    device: wgpu::Device,
    layout: wgpu::BindGroupLayout,
    pipelines: HashMap<&'static str, wgpu::ComputePipeline>,
}

impl Kernels {
    /// Compiles `source`, with `THREADS` and `constants` declared ahead of it.
    pub fn new(
        gpu: &Gpu,
        source: &str,
        constants: &[(&str, u32)],
        bindings: &[BufferBindingType],
        entry_points: &[&'static str],
    ) -> Self {
        let device = gpu.device().clone();
        let declarations: String = [("THREADS", THREADS)]
            .iter()
            .chain(constants)
            .map(|(name, value)| format!("const {name} = {value}u;\n"))
            .collect();
        let module = device.create_shader_module(wgpu::ShaderModuleDescriptor {
            label: None,
            source: wgpu::ShaderSource::Wgsl((declarations + source).into()),
        });
        let entry = |(binding, &ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        };
        let entries: Vec<_> = (0..).zip(bindings).map(entry).collect();
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label: None,
            entries: &entries,
        });
        let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(&layout)],
            ..Default::default()
        });
        let pipeline = |name| {
            device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some(name),
                layout: Some(&pipeline_layout),
                module: &module,
                entry_point: Some(name),
                compilation_options: Default::default(),
                cache: None,
            })
        };
        let pipelines = entry_points.iter().map(|&name| (name, pipeline(name))).collect();
        Self { device, layout, pipelines }
    }

    /// A bind group of `ranges`, in the order of their binding numbers.
    pub fn bind(&self, ranges: &[&BufferRange]) -> wgpu::BindGroup {
        let entries: Vec<_> = (0..)
            .zip(ranges)
            .map(|(binding, range)| wgpu::BindGroupEntry {
                binding,
                resource: wgpu::BindingResource::Buffer(range.binding()),
            })
            .collect();
        self.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &self.layout,
            entries: &entries,
        })
    }

    /// Records each entry point in turn, with at least that many threads.
    pub fn record(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        bindings: &wgpu::BindGroup,
        launches: &[(&str, u32)],
    ) {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_bind_group(0, bindings, &[]);
        for (name, threads) in launches {
            pass.set_pipeline(&self.pipelines[name]);
            pass.dispatch_workgroups(threads.div_ceil(THREADS), 1, 1);
        }
    }
}

/// A new buffer that holds `values`.
pub fn upload<T: Pod>(gpu: &Gpu, values: &[T]) -> BufferRange {
    BufferRange::whole(&gpu.device().create_buffer_init(&wgpu::util::BufferInitDescriptor {
        label: None,
        contents: bytemuck::cast_slice(values),
        usage: BufferUsages::STORAGE
            | BufferUsages::UNIFORM
            | BufferUsages::COPY_SRC
            | BufferUsages::COPY_DST,
    }))
}

/// A new buffer of zeros.
pub fn zeroed(gpu: &Gpu, bytes: u32) -> BufferRange {
    upload(gpu, &vec![0_u8; bytes as usize])
}

/// Submits `encoder`, waits for it, and returns what `range` then holds.
pub fn submit_and_read<T: Pod>(
    gpu: &Gpu,
    mut encoder: wgpu::CommandEncoder,
    range: &BufferRange,
) -> Result<Vec<T>> {
    let staging = gpu.device().create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: range.size,
        usage: BufferUsages::MAP_READ | BufferUsages::COPY_DST,
        mapped_at_creation: false,
    });
    encoder.copy_buffer_to_buffer(&range.buffer, range.offset, &staging, 0, range.size);
    // If mapping fails, so does `get_mapped_range`.
    encoder.map_buffer_on_submit(&staging, wgpu::MapMode::Read, .., drop);
    gpu.queue().submit([encoder.finish()]);
    gpu.device().poll(wgpu::PollType::wait_indefinitely())?;
    Ok(bytemuck::pod_collect_to_vec(&staging.get_mapped_range(..)?))
}
