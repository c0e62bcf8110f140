//! Growing and pruning rows on the device. `shaders/gather.wgsl` moves them.

use super::backend::{ALIGNMENT, GpuOptimizer, OnGpu};
use super::device::Gpu;
use super::faults;
use super::pipelines::dispatch;
use super::range::BufferRange;
use super::shader::{CONTROL_THREADS, Shader};
use super::store::{Segment, allocate};
use crate::error::Result;
use crate::formats::format::Format;
use crate::model::description::{Description, Storage, Tensor, TensorId};
use crate::model::layout::{Array, Coding};
use crate::optimizer::blocking::block_on;
use crate::optimizer::engine::{Change, Engine, Setup};
use crate::rules::sgd::Sgd;

impl GpuOptimizer {
    /// Grows, prunes or reorders the rows of `ids`, which must have equally many.
    ///
    /// `origins` holds one `u32` for each new row: the old row that it continues, or
    /// [`FRESH_ROW`](crate::FRESH_ROW) for zero weights and new state. Any other origin out of
    /// range starts fresh too, and is [reported](crate::Report::invalid_rows). Everything that the
    /// optimizer owns follows on the device. If allocation fails, the tensors stay as they were.
    ///
    /// This submits its own work, so first submit the steps that you have recorded and whatever
    /// writes `origins`. Afterwards ask for owned ranges again, and bind borrowed ranges and masks
    /// of the new length.
    pub fn resize_rows(&mut self, ids: &[TensorId], origins: &BufferRange) -> Result<()> {
        block_on(self.resize_rows_async(ids, origins))
    }

    /// [`resize_rows`](Self::resize_rows) for a browser, which reports a failed allocation later.
    pub async fn resize_rows_async(
        &mut self,
        ids: &[TensorId],
        origins: &BufferRange,
    ) -> Result<()> {
        self.backend.resize_on_device(&mut self.setup, ids, origins).await
    }
}

impl OnGpu {
    pub(super) async fn resize_on_device(
        &mut self,
        setup: &mut Setup,
        ids: &[TensorId],
        origins: &BufferRange,
    ) -> Result<()> {
        let backend = self;
        let (old, gpu) = (&setup.description, &backend.gpu);
        let Some(&first) = ids.first() else { return Ok(()) };
        backend.check_lent(old.tensor(first)?, "row origins", origins)?;
        old.tensors[first.0].check_len(
            "bytes of row origins, a multiple of 4",
            origins.size.next_multiple_of(4),
            origins.size,
        )?;
        let resized = old.resized(ids, origins.size / 4)?;
        let segments = allocate(gpu, &resized, ids).await?;

        // Invalid origins are counted while an array moves. Where none does, a stand-in moves.
        let moves = |(id, targets): (&TensorId, &Vec<Segment>)| {
            !targets.is_empty()
                && old.owned_layout(&old.tensors[id.0]).0.iter().any(Option::is_some)
        };
        let any_moves = ids.iter().zip(&segments).any(moves);
        let stand_in = if any_moves { Vec::new() } else { words(gpu, origins.size / 4).await? };

        let record = |encoder: &mut wgpu::CommandEncoder| {
            let mut pass = encoder.begin_compute_pass(&Default::default());
            pass.set_pipeline(&gpu.pipeline(Shader::Gather)?);
            let mut counts = true;
            for (id, targets) in ids.iter().zip(&segments) {
                let (tensor, sources) = (&old.tensors[id.0], &backend.homes[id.0].segments);
                for (array, coding) in Array::ALL.into_iter().zip(old.owned_layout(tensor).0) {
                    let Some(coding) = coding.filter(|_| !targets.is_empty()) else { continue };
                    let gather = Gather {
                        backend,
                        description: old,
                        tensor,
                        array,
                        coding,
                        origins,
                        counts: std::mem::take(&mut counts),
                    };
                    targets
                        .iter()
                        .try_for_each(|target| gather.record(&mut pass, sources, target))?;
                }
            }
            for target in &stand_in {
                let tensor = &Tensor::new("", [old.tensors[first.0].rows() as usize]);
                let (array, coding) = (Array::Weights, Coding::Float(Format::F32));
                Gather { backend, description: old, tensor, array, coding, origins, counts }
                    .record(&mut pass, &[], target)?;
            }
            Ok(())
        };
        faults::guarded(&gpu.device, "a resize", || gpu.submit(record)).await?;

        for (id, segments) in ids.iter().zip(segments) {
            backend.homes[id.0].segments = segments;
        }
        setup.description = resized;
        backend.list_owned_buffers();
        // Its bind groups would keep the old buffers alive.
        backend.program = None;
        backend.changed(Change::Work);
        Ok(())
    }
}

/// Room for `len` words, as the weights of a tensor that has nothing else.
async fn words(gpu: &Gpu, len: u64) -> Result<Vec<Segment>> {
    let mut description = Description::new(Sgd::default());
    let tensor = Tensor::new("row origins", [len as usize]).storage(Storage::BorrowedGrads);
    let id = description.add_tensor(tensor);
    Ok(allocate(gpu, &description, &[id]).await?.remove(0))
}

/// The moves of one array.
struct Gather<'a> {
    backend: &'a OnGpu,
    description: &'a Description,
    tensor: &'a Tensor,
    array: Array,
    coding: Coding,
    origins: &'a BufferRange,
    /// Whether this array is the one that counts invalid origins.
    counts: bool,
}

impl Gather<'_> {
    fn record(
        &self,
        pass: &mut wgpu::ComputePass,
        sources: &[Segment],
        target: &Segment,
    ) -> Result<()> {
        let Self { backend, tensor, array, coding, origins, .. } = *self;
        let gpu = &backend.gpu;
        // 16-bit elements move one by one; everything else in words.
        let per_word = if coding.bytes(1) == 2 { 2 } else { 1 };
        let units = |elements| coding.bytes(elements) * per_word / 4;
        let per_row = units(tensor.row_len());
        let (start, end) = (units(target.elements.start), units(target.elements.end));
        // Short enough that even with one unit a row, the origins fit a binding.
        let longest = (gpu.binding_limit() - 2 * ALIGNMENT) / 4;

        for first in (start..end).step_by(longest as usize) {
            let len = longest.min(end - first);
            let origins_start = origins.offset + first / per_row * 4;
            let window = origins_start - origins_start % ALIGNMENT;
            let window = BufferRange::new(
                &origins.buffer,
                window,
                origins.offset + (first + len).div_ceil(per_row) * 4 - window,
            );
            // A tensor that had no rows still needs the pass that fills.
            for index in 0..sources.len().max(1) {
                let source = sources.get(index);
                let job = [
                    per_word,
                    per_row,
                    tensor.rows(),
                    (index == 0).into(),
                    self.description.initial_word(tensor, array).into(),
                    (index == 0 && self.counts).into(),
                    source.map_or(0, |source| source.offsets[array] / 4),
                    source.map_or(0, |source| units(source.elements.start)),
                    source.map_or(0, |source| units(source.elements.end - source.elements.start)),
                    target.offsets[array] / 4 + (first - start) / per_word,
                    first,
                    len,
                    (origins_start - window.offset) / 4,
                ];
                let job = gpu.constant("fusestep gather", &job.map(|word| word as u32))?;
                let [source, target] = [source, Some(target)].map(|segment| {
                    let buffer = segment.and_then(|segment| segment.bank[array.binding()].as_ref());
                    buffer.unwrap_or(&job).as_entire_buffer_binding()
                });
                let buffers = [
                    backend.control.as_entire_buffer_binding(),
                    job.as_entire_buffer_binding(),
                    window.binding(),
                    source,
                    target,
                ];
                pass.set_bind_group(0, &gpu.bind_group(&gpu.pipelines.gather, buffers), &[]);
                dispatch(pass, len.div_ceil(per_word * u64::from(CONTROL_THREADS)) as u32);
            }
        }
        Ok(())
    }
}
