//! The calls that put a step inside someone else's wgpu program.

use std::sync::mpsc::{Receiver, TryRecvError, channel};

use super::backend::{GpuOptimizer, OnGpu, STATUS_BYTES};
use super::device::Gpu;
use super::faults;
use super::range::BufferRange;
use crate::error::{Error, Result};
use crate::model::description::{Tensor, TensorId};
use crate::model::layout::Array;
use crate::optimizer::engine::{Change, Engine};
use crate::step::status::{Report, Status};

impl GpuOptimizer {
    /// Records a step into `encoder`, without submitting, polling or reading back.
    ///
    /// The step keeps the options and ranges that are set now, so one encoder can hold many
    /// different steps. If the encoder is dropped, nothing has happened. On an error, nothing is
    /// recorded. The `write_` calls take effect before everything in the next submit, even steps
    /// that were recorded earlier.
    pub fn record(&mut self, encoder: &mut wgpu::CommandEncoder) -> Result<()> {
        faults::check_alive(&self.backend.gpu.device)?;
        self.backend.record(self.setup.whole()?, encoder)
    }

    /// Records a copy of the report as it stands at this point of `encoder`.
    pub fn record_report(&self, encoder: &mut wgpu::CommandEncoder) -> Result<PendingReport> {
        let gpu = &self.backend.gpu;
        let staging =
            faults::guarded_now(&gpu.device, "a report", || Ok(gpu.readable(STATUS_BYTES)))?;
        encoder.copy_buffer_to_buffer(&self.backend.control, 0, &staging, 0, STATUS_BYTES);
        let (sender, mapped) = channel();
        encoder.map_buffer_on_submit(&staging, wgpu::MapMode::Read, .., move |result| {
            drop(sender.send(result))
        });
        Ok(PendingReport { device: gpu.device.clone(), staging, mapped, arrived: None })
    }

    /// The dispatches in the next step. Builds its pipelines, if they are not yet built.
    pub fn dispatches(&mut self) -> Result<usize> {
        faults::check_alive(&self.backend.gpu.device)?;
        Ok(self.backend.refresh(&self.setup)?.0.dispatches())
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

    fn bind(&mut self, id: TensorId, array: Array, range: Option<BufferRange>) -> Result<()> {
        let description = &self.setup.description;
        let tensor = description.tensor(id)?;
        tensor.check_borrows(array)?;
        if let Some(range) = &range {
            self.backend.check_lent(tensor, array.label(), range)?;
            range.check_size(
                tensor,
                array.bytes_label(),
                description.coding(id, array).bytes(tensor.elements()),
            )?;
        }
        let slot = &mut self.backend.homes[id.0].lent[array as usize];
        if *slot != range {
            *slot = range;
            self.backend.changed(Change::Work);
        }
        Ok(())
    }

    /// Limits steps to the rows whose `u32` in `range` is not zero when the step runs; `None`
    /// shows all rows again. Several tensors may use one mask. Its buffer must not be that of
    /// this tensor's weights or gradients.
    pub fn bind_mask(&mut self, id: TensorId, range: Option<BufferRange>) -> Result<()> {
        let tensor = self.description().tensor(id)?;
        if let Some(range) = &range {
            self.backend.check_lent(tensor, "mask", range)?;
            range.check_size(tensor, "bytes of mask", 4 * tensor.rows())?;
            self.description().check_mask(id, range.size / 4)?;
        }
        self.backend.set_mask(id, range);
        Ok(())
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

    /// Where a tensor's moving average is, in f32. It is valid once a step has been applied.
    pub fn average_ranges(&self, id: TensorId) -> Result<Vec<BufferRange>> {
        self.description().check_average(id)?;
        self.ranges(id, Array::Average)
    }

    fn ranges(&self, id: TensorId, array: Array) -> Result<Vec<BufferRange>> {
        let description = self.description();
        self.backend.lent(description, id, array)?;
        let mut ranges =
            self.backend.homes[id.0].ranges(description, &description.whole(id, array));
        // A binding holds whole words.
        ranges.iter_mut().for_each(|range| range.size = range.size.next_multiple_of(4));
        Ok(ranges)
    }

    /// One `f32`: the loss scale for the next backward pass. Bind it as read-only storage or as a
    /// uniform.
    pub fn loss_scale_range(&self) -> BufferRange {
        BufferRange::new(&self.backend.control, 0, 4)
    }

    /// The device that this optimizer runs on.
    pub fn gpu(&self) -> &Gpu {
        &self.backend.gpu
    }
}

impl OnGpu {
    pub(super) fn check_lent(
        &self,
        tensor: &Tensor,
        what: &str,
        range: &BufferRange,
    ) -> Result<()> {
        if self.owned_buffers.contains(&range.buffer) {
            return Err(tensor
                .invalid(format!("the buffer given for its {what} belongs to this optimizer")));
        }
        range.check(tensor, what)
    }
}

/// A [`Report`] on its way from the device.
#[derive(Debug)]
pub struct PendingReport {
    device: wgpu::Device,
    staging: wgpu::Buffer,
    mapped: Receiver<Result<(), wgpu::BufferAsyncError>>,
    arrived: Option<Report>,
}

impl PendingReport {
    /// The report, once its encoder has been submitted and has run. Never waits.
    pub fn try_read(&mut self) -> Result<Option<Report>> {
        if self.arrived.is_none() {
            let device = &self.device;
            faults::poll(device, wgpu::PollType::Poll)?;
            match self.mapped.try_recv() {
                Ok(mapped) => mapped.map_err(|error| faults::unmappable(device, error))?,
                Err(TryRecvError::Empty) => return Ok(None),
                Err(TryRecvError::Disconnected) => {
                    let cause = "its encoder was dropped, or reading it has failed before".into();
                    return Err(Error::Device { what: "a report".into(), cause });
                }
            }
            let view = self
                .staging
                .get_mapped_range(..)
                .map_err(|error| faults::unmappable(device, error))?;
            self.arrived = Some(bytemuck::pod_read_unaligned::<Status>(&view).report());
        }
        Ok(self.arrived)
    }
}
