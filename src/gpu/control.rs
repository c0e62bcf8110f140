//! The buffer in which the device remembers the status and each tensor's counters. Twin:
//! `shaders/control.wgsl`.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::device::Gpu;
use super::range::{ALIGNMENT, BufferRange};
use crate::error::Result;
use crate::rules::declaration::{MAX_OPTIONS, MAX_RUNNING, MAX_SCALARS};
use crate::step::statistics::Counters;
use crate::step::status::Status;

/// The shader's `Status`: what the host reads, and then what only kernels do.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct DeviceStatus {
    pub status: Status,
    pub grad_shift: u32,
    pub grad_scale: f32,
    pub grad_limit: f32,
    pub average_share: f32,
    pub padding: u32,
}

/// The shader's `Step`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct StepRecord {
    pub count: u32,
    pub applies: u32,
    pub noise_key: u32,
    pub average_key: u32,
    pub running: [f32; MAX_RUNNING],
    pub grad_scale: f32,
    pub padding: u32,
    pub options: [f32; MAX_OPTIONS],
    pub scalars: [f32; MAX_SCALARS],
    pub norms: [f32; 4],
}

impl StepRecord {
    pub fn of(counters: &Counters) -> Self {
        Self { count: counters.step, running: counters.running, ..Self::zeroed() }
    }

    /// The counters in the bytes of some records.
    pub fn read(bytes: &[u8]) -> Vec<Counters> {
        let counters = |bytes| {
            let Self { count, applies, running, norms: [norms @ .., _], .. } =
                bytemuck::pod_read_unaligned(bytes);
            Counters { step: count, running, norms: (applies != 0).then_some(norms) }
        };
        bytes.chunks(size_of::<Self>()).map(counters).collect()
    }
}

/// Where the record of the tensor at `position` starts.
pub(super) fn step_offset(position: usize) -> u64 {
    (size_of::<DeviceStatus>() + size_of::<StepRecord>() * position) as u64
}

/// A control buffer with room for that many tensors.
pub(super) fn control_buffer(gpu: &Gpu, tensors: usize) -> Result<wgpu::Buffer> {
    let bytes = step_offset(tensors.max(1));
    gpu.check_fits("the step counts of all tensors", bytes)?;
    Ok(gpu.storage("fusestep control", bytes, wgpu::BufferUsages::empty()))
}

/// Records the copies that give `new` the status of `old`, and the records of `kept` one after another.
pub(super) fn carry_over(
    encoder: &mut wgpu::CommandEncoder,
    old: &wgpu::Buffer,
    new: &wgpu::Buffer,
    kept: impl Iterator<Item = Range<usize>>,
) {
    encoder.copy_buffer_to_buffer(old, 0, new, 0, step_offset(0));
    let mut position = 0;
    for run in kept.filter(|run| !run.is_empty()) {
        let (start, end) = (step_offset(run.start), step_offset(run.end));
        encoder.copy_buffer_to_buffer(old, start, new, step_offset(position), end - start);
        position += run.len();
    }
}

/// The buffers that belong to no tensor.
#[derive(Debug)]
pub(super) struct SharedBuffers {
    /// The shader's `Control`. It is replaced when tensors come, go or move.
    pub control: wgpu::Buffer,
    /// A copy of the loss scale. Callers bind it, so it is never replaced.
    pub loss_scale: wgpu::Buffer,
    /// For unused bindings.
    pub placeholder: wgpu::Buffer,
}

impl SharedBuffers {
    pub fn new(gpu: &Gpu, tensors: usize) -> Result<Self> {
        let placeholder_bytes = u64::from(gpu.storage_bindings()) * ALIGNMENT;
        Ok(Self {
            control: control_buffer(gpu, tensors)?,
            loss_scale: gpu.storage("fusestep loss scale", 16, wgpu::BufferUsages::UNIFORM),
            placeholder: gpu.storage(
                "fusestep placeholder",
                placeholder_bytes,
                wgpu::BufferUsages::empty(),
            ),
        })
    }

    pub fn bytes(&self) -> u64 {
        self.control.size() + self.loss_scale.size() + self.placeholder.size()
    }

    /// A part of the placeholder that overlaps no other.
    pub fn placeholder(&self, index: usize) -> BufferRange {
        BufferRange::new(&self.placeholder, index as u64 * ALIGNMENT, ALIGNMENT)
    }
}
