//! What the GPU backend holds, and its side of the optimizer's calls.

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashSet;

use super::device::Gpu;
use super::range::BufferRange;
use super::store::Home;
use super::{copy, faults, record, store};
use crate::error::{Error, Result};
use crate::math::noise::name_hash;
use crate::model::description::{Description, TensorId};
use crate::model::layout::{Array, Span};
use crate::optimizer::blocking::block_on;
use crate::optimizer::engine::{Backend, Change, Engine, Setup};
use crate::optimizer::handle::Optimizer;
use crate::step::status::Status;

/// The largest alignment that a device may ask of a binding's offset.
pub(super) const ALIGNMENT: u64 = 256;
/// The part of the shader's `Status` that the host reads.
pub(super) const STATUS_BYTES: u64 = size_of::<Status>() as u64;
/// Words in the shader's `Step`, of which the first is the count.
pub(super) const STEP_WORDS: usize = 16;
/// `step` waits rather than queue more than this, so that memory stays flat.
pub(super) const MAX_STEPS_IN_FLIGHT: usize = 64;

/// Where a tensor's `Step` is in the control buffer.
pub(super) fn step_offset(tensor: usize) -> u64 {
    80 + 4 * (STEP_WORDS * tensor) as u64
}

/// An optimizer on a wgpu device.
pub type GpuOptimizer = Optimizer<OnGpu>;

/// The backend of [`GpuOptimizer`].
#[derive(Debug)]
pub struct OnGpu {
    pub(super) gpu: Gpu,
    pub(super) homes: Vec<Home>,
    pub(super) name_hashes: Vec<u32>,
    /// The shader's `Control`.
    pub(super) control: wgpu::Buffer,
    /// For unused bindings.
    pub(super) placeholder: wgpu::Buffer,
    pub(super) owned_buffers: FxHashSet<wgpu::Buffer>,
    pub(super) program: Option<record::Program>,
    pub(super) program_is_stale: bool,
    pub(super) settings: Option<wgpu::BindGroup>,
    pub(super) uploads: copy::Uploads,
    pub(super) in_flight: VecDeque<wgpu::SubmissionIndex>,
}

impl GpuOptimizer {
    /// Checks the description and allocates everything. Pipelines are built by the first step.
    pub fn new(gpu: &Gpu, description: Description) -> Result<Self> {
        block_on(Self::new_async(gpu, description))
    }

    /// [`new`](Self::new) for a browser, which reports a failed allocation later.
    pub async fn new_async(gpu: &Gpu, description: Description) -> Result<Self> {
        description.check()?;
        let ids: Vec<_> = description.tensors().map(|(id, _)| id).collect();
        let control_bytes = step_offset(ids.len().max(1));
        gpu.check_fits("the step counts of all tensors", control_bytes)?;
        let segments = store::allocate(gpu, &description, &ids).await?;
        let (control, placeholder) = faults::guarded(&gpu.device, "the step counts", || {
            let placeholder_bytes = u64::from(gpu.storage_bindings()) * ALIGNMENT;
            Ok((
                gpu.storage("fusestep control", control_bytes, wgpu::BufferUsages::UNIFORM),
                gpu.storage("fusestep placeholder", placeholder_bytes, wgpu::BufferUsages::empty()),
            ))
        })
        .await?;
        let mut backend = OnGpu {
            gpu: gpu.clone(),
            homes: segments
                .into_iter()
                .map(|segments| Home { segments, ..Home::default() })
                .collect(),
            name_hashes: description.tensors.iter().map(|tensor| name_hash(&tensor.name)).collect(),
            control,
            placeholder,
            owned_buffers: FxHashSet::default(),
            program: None,
            program_is_stale: true,
            settings: None,
            uploads: copy::Uploads::default(),
            in_flight: VecDeque::new(),
        };
        backend.list_owned_buffers();
        Self::start(description, backend)
    }
}

impl OnGpu {
    pub(super) fn list_owned_buffers(&mut self) {
        let banks = self
            .homes
            .iter()
            .flat_map(|home| &home.segments)
            .flat_map(|segment| segment.bank.iter().flatten());
        self.owned_buffers = banks.chain([&self.control, &self.placeholder]).cloned().collect();
    }

    pub(super) fn set_mask(&mut self, id: TensorId, range: Option<BufferRange>) {
        if self.homes[id.0].mask != range {
            self.homes[id.0].mask = range;
            self.changed(Change::Work);
        }
    }

    /// The array's range if it is borrowed. It must be bound, and still fit the tensor.
    pub(super) fn lent(
        &self,
        description: &Description,
        id: TensorId,
        array: Array,
    ) -> Result<Option<&BufferRange>> {
        let tensor = description.tensor(id)?;
        if !tensor.storage.borrows(array) {
            return Ok(None);
        }
        let range = self.homes[id.0].lent[array as usize].as_ref();
        let range = range.ok_or_else(|| {
            tensor.invalid(format!("its {} are borrowed, and none are bound", array.label()))
        })?;
        range.check_size(
            tensor,
            array.bytes_label(),
            description.coding(id, array).bytes(tensor.elements()),
        )?;
        Ok(Some(range))
    }
}

impl Backend for OnGpu {}

impl Engine for OnGpu {
    fn changed(&mut self, change: Change) {
        match change {
            Change::Numbers => self.settings = None,
            Change::Work => self.program_is_stale = true,
        }
    }

    fn step(&mut self, setup: &Setup) -> Result<()> {
        let gpu = self.gpu.clone();
        if self.in_flight.len() == MAX_STEPS_IN_FLIGHT {
            faults::poll(
                &gpu.device,
                wgpu::PollType::Wait {
                    submission_index: self.in_flight.pop_front(),
                    timeout: None,
                },
            )?;
        }
        let submission = faults::guarded_now(&gpu.device, "a step", || {
            gpu.submit(|encoder| self.record(setup, encoder))
        })?;
        self.in_flight.extend(submission);
        Ok(())
    }

    fn wait(&self) -> Result<()> {
        faults::guarded_now(&self.gpu.device, "queued uploads", || Ok(self.gpu.queue.submit([])))?;
        self.gpu.wait()
    }

    fn held_bytes(&self) -> u64 {
        let tables = self.program.as_ref().map_or(0, record::Program::bytes);
        self.owned_buffers.iter().map(wgpu::Buffer::size).sum::<u64>() + tables
    }

    fn check_access(
        &self,
        description: &Description,
        id: TensorId,
        array: Array,
        writes: bool,
    ) -> Result<()> {
        use wgpu::BufferUsages as Usage;
        let Some(range) = self.lent(description, id, array)? else { return Ok(()) };
        let tensor = &description.tensors[id.0];
        // Writing half a word means reading the other half first.
        let ragged = !description.coding(id, array).bytes(tensor.elements()).is_multiple_of(4);
        let usage = match (writes, ragged) {
            (false, _) => Usage::COPY_SRC,
            (true, false) => Usage::COPY_DST,
            (true, true) if cfg!(target_family = "wasm") => {
                return Err(tensor.invalid("in a browser, a borrowed 16-bit range of odd length cannot be written from the host"));
            }
            (true, true) => Usage::COPY_SRC | Usage::COPY_DST,
        };
        range.check_usage(tensor, array.label(), usage)
    }

    async fn read(
        &self,
        description: &Description,
        spans: &[Span],
        sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let ranges: Vec<_> = spans
            .iter()
            .flat_map(|span| self.homes[span.tensor.0].ranges(description, span))
            .collect();
        self.gpu.download(&ranges, sink).await
    }

    fn write(&mut self, description: &Description, span: &Span, mut bytes: &[u8]) -> Result<()> {
        for range in self.homes[span.tensor.0].ranges(description, span) {
            let part = bytes.split_off(..range.size as usize).expect("the bytes fill the span");
            let (words, half) = part.split_at(part.len() & !3);
            self.gpu.upload(&range.buffer, range.offset, words, &mut self.uploads)?;
            if !half.is_empty() {
                let last = BufferRange::new(&range.buffer, range.end() - 4, 4);
                let borrowed = description.tensors[span.tensor.0].storage.borrows(span.array);
                let mut word = if borrowed {
                    block_on(self.gpu.download_vec(last.clone()))?
                } else {
                    vec![0; 4]
                };
                word[..half.len()].copy_from_slice(half);
                self.gpu.upload(&last.buffer, last.offset, &word, &mut self.uploads)?;
            }
        }
        Ok(())
    }

    async fn read_status(&self) -> Result<Status> {
        let bytes = self.gpu.download_vec(BufferRange::new(&self.control, 0, STATUS_BYTES)).await?;
        Ok(bytemuck::pod_read_unaligned(&bytes))
    }

    fn write_status(&mut self, status: &Status) -> Result<()> {
        self.gpu.upload(&self.control, 0, bytemuck::bytes_of(status), &mut self.uploads)
    }

    async fn read_counts(&self, tensors: Range<usize>) -> Result<Vec<u32>> {
        let (start, end) = (step_offset(tensors.start), step_offset(tensors.end));
        let bytes =
            self.gpu.download_vec(BufferRange::new(&self.control, start, end - start)).await?;
        Ok(bytes
            .as_chunks()
            .0
            .iter()
            .step_by(STEP_WORDS)
            .map(|word| u32::from_le_bytes(*word))
            .collect())
    }

    fn write_counts(&mut self, first_tensor: usize, counts: &[u32]) -> Result<()> {
        let mut steps = vec![[0; STEP_WORDS]; counts.len()];
        steps.iter_mut().zip(counts).for_each(|(step, &count)| step[0] = count);
        self.gpu.upload(
            &self.control,
            step_offset(first_tensor),
            bytemuck::cast_slice(&steps),
            &mut self.uploads,
        )
    }

    async fn resize(&mut self, setup: &mut Setup, ids: &[TensorId], origins: &[u32]) -> Result<()> {
        let range = BufferRange::new(&self.gpu.filled(origins)?, 0, size_of_val(origins) as u64);
        self.resize_on_device(setup, ids, &range).await
    }

    fn write_mask(&mut self, id: TensorId, visible: Option<&[u32]>) -> Result<()> {
        let upload = |flags: &[u32]| {
            let buffer = faults::guarded_now(&self.gpu.device, "a mask", || {
                self.gpu.constant("fusestep mask", flags)
            })?;
            Ok::<_, Error>(BufferRange::new(&buffer, 0, size_of_val(flags) as u64))
        };
        let range = visible.map(upload).transpose()?;
        self.set_mask(id, range);
        Ok(())
    }
}
