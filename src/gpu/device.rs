//! A wgpu device, opened or borrowed, and the pipelines built on it.

use std::sync::Arc;

use super::faults;
use super::pipelines::Pipelines;
use super::range::ALIGNMENT;
use super::shape::KernelShape;
use crate::check;
use crate::error::{Error, Result};
use crate::optimizer::blocking::block_on;

/// More storage bindings would save few launches, and each one lengthens the shader.
const MAX_BINDINGS: u32 = 64;
const MIN_BINDING_BYTES: u64 = 4096;

/// A device to make optimizers on. Clones share it, and its compiled pipelines.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub(super) device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(super) limits: wgpu::Limits,
    is_software: bool,
    pub(super) shape: KernelShape,
    pub(super) pipelines: Arc<Pipelines>,
}

fn instance() -> wgpu::Instance {
    wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env())
}

impl Gpu {
    /// Opens the most capable adapter, which is a software one if there is no other.
    pub fn open() -> Result<Self> {
        block_on(Self::open_async())
    }

    /// [`open`](Self::open) without blocking.
    pub async fn open_async() -> Result<Self> {
        let options = wgpu::RequestAdapterOptions {
            power_preference: wgpu::PowerPreference::HighPerformance,
            ..Default::default()
        };
        let adapter = instance().request_adapter(&options).await;
        let adapter = adapter.map_err(|_| Error::NoDevice(Self::why_no_hardware()))?;
        Self::from_adapter(&adapter).await
    }

    /// Every adapter that can run compute shaders, the most capable first.
    pub async fn adapters() -> Vec<wgpu::Adapter> {
        use wgpu::DeviceType::{Cpu, DiscreteGpu, IntegratedGpu};
        let mut adapters = instance().enumerate_adapters(wgpu::Backends::all()).await;
        adapters.retain(|adapter| {
            adapter
                .get_downlevel_capabilities()
                .flags
                .contains(wgpu::DownlevelFlags::COMPUTE_SHADERS)
        });
        adapters.sort_by_cached_key(|adapter| {
            let info = adapter.get_info();
            let kind = info.device_type;
            (
                kind == Cpu,
                info.backend == wgpu::Backend::Gl,
                kind != DiscreteGpu,
                kind != IntegratedGpu,
            )
        });
        adapters
    }

    /// Opens `adapter` with its own limits, since larger bindings mean fewer dispatches, and with
    /// timestamp queries if it has them.
    pub async fn from_adapter(adapter: &wgpu::Adapter) -> Result<Self> {
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("fusestep"),
            required_features: adapter.features() & wgpu::Features::TIMESTAMP_QUERY,
            required_limits: adapter.limits(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let opened = adapter.request_device(&descriptor).await;
        let (device, queue) = opened
            .map_err(|error| Error::NoDevice(format!("{}: {error}", adapter.get_info().name)))?;
        Self::from_device(&device, &queue)
    }

    /// Uses your device. WebGPU's default limits are enough, and no handler is set on it.
    pub fn from_device(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self> {
        let limits = device.limits();
        let needs = [
            (
                "max_storage_buffers_per_shader_stage",
                u64::from(limits.max_storage_buffers_per_shader_stage),
                8,
            ),
            (
                "max_compute_invocations_per_workgroup",
                limits.max_compute_invocations_per_workgroup.into(),
                256,
            ),
            ("max_compute_workgroup_size_x", limits.max_compute_workgroup_size_x.into(), 256),
            (
                "max_compute_workgroups_per_dimension",
                limits.max_compute_workgroups_per_dimension.into(),
                65535,
            ),
            (
                "max_compute_workgroup_storage_size",
                limits.max_compute_workgroup_storage_size.into(),
                12 << 10,
            ),
            (
                "max_storage_buffer_binding_size",
                limits.max_storage_buffer_binding_size,
                MIN_BINDING_BYTES,
            ),
            ("max_buffer_size", limits.max_buffer_size, MIN_BINDING_BYTES),
        ];
        if let Some((name, has, needed)) = needs.into_iter().find(|(_, has, needed)| has < needed) {
            return Err(Error::NoDevice(format!(
                "its limit `{name}` is {has}, and fusestep needs {needed}"
            )));
        }
        faults::check_alive(device)?;
        let is_software = device.adapter_info().device_type == wgpu::DeviceType::Cpu;
        Ok(Self {
            device: device.clone(),
            queue: queue.clone(),
            limits,
            is_software,
            shape: if is_software { KernelShape::SOFTWARE } else { KernelShape::HARDWARE },
            pipelines: Arc::new(Pipelines::new(device)),
        })
    }

    /// The same device, with another kernel shape for the optimizers made from it.
    pub fn with_shape(self, shape: KernelShape) -> Result<Self> {
        let KernelShape { threads, rounds } = shape;
        let fits = threads.is_power_of_two() && (8..=256).contains(&threads);
        check::that(
            "threads",
            fits,
            format_args!("is {threads}, but must be a power of two from 8 to 256"),
        )
        .and_then(|()| {
            check::that(
                "rounds",
                (1..=KernelShape::MAX_ROUNDS).contains(&rounds),
                format_args!("is {rounds}, but must be from 1 to 32"),
            )
        })
        .map_err(|problem| problem.of("kernel shape"))?;
        Ok(Self { shape, ..self })
    }

    /// The same device, as if its bindings held at most `bytes`.
    pub(crate) fn with_binding_bytes(mut self, bytes: u64) -> Self {
        let limit = &mut self.limits.max_storage_buffer_binding_size;
        *limit = bytes.clamp(MIN_BINDING_BYTES, *limit);
        self
    }

    /// The kernel shape in use.
    pub fn shape(&self) -> KernelShape {
        self.shape
    }

    /// The device, for your own buffers and kernels.
    pub fn device(&self) -> &wgpu::Device {
        &self.device
    }

    /// The device's queue.
    pub fn queue(&self) -> &wgpu::Queue {
        &self.queue
    }

    /// Whether the adapter runs shaders on the CPU.
    pub fn is_software(&self) -> bool {
        self.is_software
    }

    /// How many storage buffers a kernel may bind.
    pub(super) fn storage_bindings(&self) -> u32 {
        let limits = &self.limits;
        // Metal counts uniforms against the same limit, and a kernel has up to two.
        let with_uniforms = limits.max_buffers_and_acceleration_structures_per_shader_stage;
        limits
            .max_storage_buffers_per_shader_stage
            .min(with_uniforms.saturating_sub(2))
            .clamp(8, MAX_BINDINGS)
    }

    /// The most bytes in one binding. Shaders index bytes with 32 signed bits on some backends.
    pub(super) fn binding_limit(&self) -> u64 {
        let limit = self
            .limits
            .max_storage_buffer_binding_size
            .min(self.limits.max_buffer_size)
            .min(i32::MAX as u64);
        limit - limit % ALIGNMENT
    }

    /// A zeroed storage buffer that can also be copied to and from.
    pub(super) fn storage(
        &self,
        label: &str,
        size: u64,
        extra: wgpu::BufferUsages,
    ) -> wgpu::Buffer {
        use wgpu::BufferUsages as Usage;
        let usage = Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST | extra;
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: Some(label),
            size,
            usage,
            mapped_at_creation: false,
        })
    }

    /// A buffer that never changes, so that a recorded step owns what it was recorded with.
    pub(super) fn constant(&self, label: &str, words: &[u32]) -> Result<wgpu::Buffer> {
        let size = size_of_val(words) as u64;
        let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::UNIFORM;
        let descriptor = wgpu::BufferDescriptor {
            label: Some(label),
            size: size.max(4),
            usage,
            mapped_at_creation: true,
        };
        let buffer = self.device.create_buffer(&descriptor);
        let mut view = buffer
            .get_mapped_range_mut(..)
            .map_err(|error| faults::unmappable(&self.device, error))?;
        view.slice(..size as usize).copy_from_slice(bytemuck::cast_slice(words));
        drop(view);
        buffer.unmap();
        Ok(buffer)
    }

    /// Refuses a table that does not fit one binding.
    pub(super) fn check_fits(&self, what: &str, bytes: u64) -> Result<()> {
        crate::limits::check(bytes, self.binding_limit(), || {
            format!("{what}, {bytes} bytes in one binding,")
        })
    }
}
