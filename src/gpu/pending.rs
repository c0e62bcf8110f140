//! A report on its way from the device.

use std::sync::mpsc::{Receiver, TryRecvError, channel};

use super::control::{StepRecord, step_offset};
use super::device::Gpu;
use super::faults;
use crate::error::{Error, Result};
use crate::model::tensor::TensorId;
use crate::step::statistics::{Statistics, report};
use crate::step::status::{Report, Status};

/// A [`Report`] on its way from the device, with the step's [`Statistics`] if it kept them.
#[derive(Debug)]
pub struct PendingReport {
    device: wgpu::Device,
    staging: wgpu::Buffer,
    /// The tensors whose records are copied after the status.
    ids: Vec<TensorId>,
    mapped: Receiver<Result<(), wgpu::BufferAsyncError>>,
    arrived: Option<(Report, Statistics)>,
}

impl PendingReport {
    pub(super) fn record(
        gpu: &Gpu,
        control: &wgpu::Buffer,
        ids: Vec<TensorId>,
        encoder: &mut wgpu::CommandEncoder,
    ) -> Result<Self> {
        let bytes = step_offset(ids.len());
        let staging = faults::guarded_now(&gpu.device, "a report", || Ok(gpu.readable(bytes)))?;
        encoder.copy_buffer_to_buffer(control, 0, &staging, 0, bytes);
        let (sender, mapped) = channel();
        encoder.map_buffer_on_submit(&staging, wgpu::MapMode::Read, .., move |result| {
            drop(sender.send(result))
        });
        Ok(Self { device: gpu.device.clone(), staging, ids, mapped, arrived: None })
    }

    /// The statistics, once [`try_read`](Self::try_read) has given the report.
    pub fn statistics(&self) -> Option<&Statistics> {
        self.arrived.as_ref().map(|(_, statistics)| statistics)
    }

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
            self.arrived = self.decode(&view);
        }
        Ok(self.arrived.as_ref().map(|&(report, _)| report))
    }

    /// The buffer that the report is copied to. If the encoder is submitted outside wgpu, as from
    /// JavaScript, nothing maps it: map it yourself, and [`decode`](Self::decode) its bytes.
    pub fn buffer(&self) -> &wgpu::Buffer {
        &self.staging
    }

    /// The report in all the bytes of [`buffer`](Self::buffer). `None` if the copy has not run.
    pub fn decode(&self, bytes: &[u8]) -> Option<(Report, Statistics)> {
        let bytes = bytes.get(..self.staging.size() as usize)?;
        let status: Status = bytemuck::pod_read_unaligned(&bytes[..size_of::<Status>()]);
        let counters = StepRecord::read(&bytes[step_offset(0) as usize..]);
        let report = report(&status, &counters);
        let statistics = Statistics::new(&status, self.ids.iter().copied().zip(counters));
        // A new buffer holds zeros, and a loss scale is never zero.
        (status.loss_scale != 0.0).then_some((report, statistics))
    }
}
