//! The calls that put a step inside someone else's wgpu program.

use super::backend::{GpuOptimizer, OnGpu, lent};
use super::device::Gpu;
use super::faults;
use super::pending::PendingReport;
use super::range::BufferRange;
use crate::error::Result;
use crate::model::layout::Array;
use crate::model::tensor::TensorId;
use crate::optimizer::blocking::block_on;

impl GpuOptimizer {
    /// Records a step into `encoder`, without submitting, polling or reading back.
    ///
    /// The step keeps the options and ranges that are set now, so one encoder can hold many
    /// different steps. If the encoder is dropped, nothing has happened. On an error, nothing is
    /// recorded. The `write_` calls take effect before everything in the next submit, even steps
    /// that were recorded earlier.
    pub fn record(&mut self, encoder: &mut wgpu::CommandEncoder) -> Result<()> {
        faults::check_alive(&self.backend.gpu.device)?;
        self.step_with("record a step", |backend, run| backend.record(run, encoder))
    }

    /// Records a copy of the report as it stands at this point of `encoder`.
    pub fn record_report(&self, encoder: &mut wgpu::CommandEncoder) -> Result<PendingReport> {
        let watched = self.run.records.iter().filter(|_| self.backend.has_kept_statistics);
        let ids = watched.map(|record| record.id).collect();
        PendingReport::record(&self.backend.gpu, &self.backend.shared.control, ids, encoder)
    }

    /// The dispatches in the next step. Builds its pipelines and allocates its state, if that is
    /// not yet done.
    pub fn dispatches(&mut self) -> Result<usize> {
        faults::check_alive(&self.backend.gpu.device)?;
        Ok(self.backend.refresh(&mut self.run)?.0.dispatches())
    }

    /// Lends a borrowed tensor's weights, until they are bound again. The buffer needs the usage
    /// `STORAGE`, and `COPY_SRC` or `COPY_DST` only to be read or written through the optimizer.
    pub fn bind_weights(&mut self, id: TensorId, range: BufferRange) -> Result<()> {
        self.bind(id, Array::Weights, Some(range))
    }

    /// Lends a tensor's gradients, until they are bound again. With `None`, the tensor has no
    /// gradient and keeps its weights, state and step count.
    pub fn bind_grads(&mut self, id: TensorId, range: Option<BufferRange>) -> Result<()> {
        self.bind(id, Array::Grads, range)
    }

    /// Leaves a borrowed tensor out of the following steps altogether, until its weights or its
    /// gradients are bound again. Unlike a frozen tensor it needs no weights, and its average rests.
    /// This is for the tensors of a model that is not at hand, as when two take turns.
    pub fn set_aside(&mut self, id: TensorId) -> Result<()> {
        let position = self.description().position(id)?;
        let tensor = &self.description().tensors[position];
        tensor.check_borrows(Array::Weights.is_borrowed(tensor.storage), "weights")?;
        if !self.run.records[position].home.is_aside {
            self.bind_grads(id, None)?;
            (self.run.records[position].home.is_aside, self.backend.program_is_stale) =
                (true, true);
        }
        Ok(())
    }

    fn bind(&mut self, id: TensorId, array: Array, range: Option<BufferRange>) -> Result<()> {
        let (description, position) = (self.description(), self.description().position(id)?);
        let tensor = &description.tensors[position];
        tensor.check_borrows(array.is_borrowed(tensor.storage), array.label())?;
        if let Some(range) = &range {
            self.backend.check_lent(tensor, array.label(), range)?;
            let precision = description.group_of(tensor).precision;
            let size = [precision.params, precision.grads][array.index()].size() as u64;
            range.check_size(tensor, array.bytes_label(), size * tensor.elements())?;
        }
        let home = &mut self.run.records[position].home;
        self.backend.program_is_stale |= home.lent[array.index()] != range || home.is_aside;
        (home.lent[array.index()], home.is_aside) = (range, false);
        if array == Array::Grads {
            (home.awaits_grads, self.backend.knows_grads) = (false, true);
        }
        Ok(())
    }

    /// Limits steps to the rows whose `u32` in `range` is not zero when the step runs; `None`
    /// shows all rows again. Several tensors may use one mask. Its buffer must not be that of
    /// this tensor's weights or gradients.
    pub fn bind_mask(&mut self, id: TensorId, range: Option<BufferRange>) -> Result<()> {
        let position = self.description().position(id)?;
        let tensor = &self.description().tensors[position];
        if let Some(range) = &range {
            self.backend.check_lent(tensor, "mask", range)?;
            range.check_size(tensor, "bytes of mask", 4 * tensor.rows())?;
            self.description().check_mask(tensor, range.size / 4)?;
        }
        let record = &mut self.run.records[position];
        self.backend.set_mask(&mut record.home, range);
        record.awaits_mask = false;
        Ok(())
    }

    /// Grows, prunes or reorders the rows of `ids`, which must have equally many.
    ///
    /// `origins` holds one `u32` for each new row: the old row that it continues, or
    /// [`FRESH_ROW`](crate::FRESH_ROW) for zero weights and new state. Any other origin out of
    /// range starts fresh too, and is [reported](crate::Report::invalid_rows). Everything that the
    /// optimizer owns follows on the device. If allocation fails, the tensors stay as they were.
    ///
    /// This submits its own work, so first submit the steps that you have recorded and whatever
    /// writes `origins`. Other tensors may move too, so ask for every owned range again afterwards;
    /// one that has moved can no longer be bound. The masks and borrowed ranges of `ids` are
    /// dropped, and a step fails until they are bound again.
    pub fn resize_rows(&mut self, ids: &[TensorId], origins: &BufferRange) -> Result<()> {
        block_on(self.resize_rows_async(ids, origins))
    }

    /// [`resize_rows`](Self::resize_rows) for a browser, which reports a failed allocation later.
    pub async fn resize_rows_async(
        &mut self,
        ids: &[TensorId],
        origins: &BufferRange,
    ) -> Result<()> {
        let Some(&first) = ids.first() else { return Ok(()) };
        let tensor = self.description().tensor(first)?;
        self.backend.check_lent(tensor, "row origins", origins)?;
        tensor.check_len(
            "bytes of row origins, a multiple of 4",
            origins.size.next_multiple_of(4),
            origins.size,
        )?;
        let resize = async |backend: &mut OnGpu, run: &mut _, new: &_, positions: &_| {
            backend.resize_on_device(run, new, positions, origins).await
        };
        self.resize_with(ids, origins.size / 4, resize).await
    }

    /// Where a tensor's weights are. An owned tensor has one range, or several in order if it
    /// outgrows a binding, or none if it is empty; each can be bound as it is.
    pub fn weight_ranges(&self, id: TensorId) -> Result<Vec<BufferRange>> {
        self.ranges(id, Array::Weights)
    }

    /// Where a tensor's gradients are, split like its [weights](Self::weight_ranges).
    pub fn grad_ranges(&self, id: TensorId) -> Result<Vec<BufferRange>> {
        self.ranges(id, Array::Grads)
    }

    /// Where a tensor's moving average is, in f32. It is valid once a step has been applied. It is
    /// split like the weights, unless it was started on a running optimizer.
    pub fn average_ranges(&self, id: TensorId) -> Result<Vec<BufferRange>> {
        self.description().check_average(self.description().tensor(id)?)?;
        self.ranges(id, Array::Average)
    }

    fn ranges(&self, id: TensorId, array: Array) -> Result<Vec<BufferRange>> {
        let description = self.description();
        let position = description.position(id)?;
        lent(&self.run, position, array)?;
        let mut ranges = self.run.records[position]
            .home
            .ranges(description, &description.whole(position, array));
        // A binding holds whole words.
        ranges.iter_mut().for_each(|range| range.size = range.size.next_multiple_of(4));
        Ok(ranges)
    }

    /// One `f32`: the loss scale for the next backward pass. Bind it as read-only storage or as a
    /// uniform.
    pub fn loss_scale_range(&self) -> BufferRange {
        BufferRange::new(&self.backend.shared.loss_scale, 0, 4)
    }

    /// The device that this optimizer runs on.
    pub fn gpu(&self) -> &Gpu {
        &self.backend.gpu
    }
}
