//! A wgpu device, opened or borrowed, and the pipelines built on it.

use std::sync::Arc;

use super::backend::ALIGNMENT;
use super::faults;
use super::pipelines::Pipelines;
use crate::check;
use crate::error::{Error, Result};
use crate::optimizer::blocking::block_on;

const MIN_BINDING_BYTES: u64 = 4096;

/// How much one workgroup takes. Results do not depend on it, except for the last digits of the
/// gradient norm; `fusestep bench --tune` finds the fastest for a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KernelShape {
    /// The workgroup size: a power of two from 8 to 256.
    pub threads: u32,
    /// How many times each thread takes four elements: from 1 to 32.
    pub rounds: u32,
}

impl KernelShape {
    /// The default on a GPU.
    pub const HARDWARE: Self = Self { threads: 256, rounds: 4 };
    /// The default on a software adapter, which pays for every thread and every barrier.
    pub const SOFTWARE: Self = Self { threads: 8, rounds: 32 };

    /// Shaders keep a set of rounds in the bits of a word.
    const MAX_ROUNDS: u32 = 32;

    /// The shape with up to `factor` times the rounds.
    pub(super) fn longer(self, factor: u32) -> Self {
        Self { rounds: (factor * self.rounds).min(Self::MAX_ROUNDS), ..self }
    }

    pub(super) fn chunk_elements(self) -> u64 {
        u64::from(self.threads * self.rounds * 4)
    }
}

/// A device to make optimizers on. Clones share it, and its compiled pipelines.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub(super) device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(super) limits: wgpu::Limits,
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
        let is_software = device.adapter_info().device_type == wgpu::DeviceType::Cpu;
        Ok(Self {
            device: device.clone(),
            queue: queue.clone(),
            limits,
            shape: if is_software { KernelShape::SOFTWARE } else { KernelShape::HARDWARE },
            pipelines: Arc::new(faults::guarded_now(device, "the pipeline layouts", || {
                Ok(Pipelines::new(device))
            })?),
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
        self.device.adapter_info().device_type == wgpu::DeviceType::Cpu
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
