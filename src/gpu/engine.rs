//! The GPU's side of the optimizer's calls.

use std::ops::Range;

use super::backend::{GpuOptimizer, OnGpu, lent};
use super::control::{StepRecord, step_offset};
use super::device::Gpu;
use super::faults;
use super::program::{Program, record_swap};
use super::range::BufferRange;
use super::store::GpuHome;
use crate::error::{Error, Result};
use crate::model::description::Description;
use crate::model::layout::{Array, Lot, Span};
use crate::optimizer::blocking::block_on;
use crate::optimizer::engine::{Backend, Change, Engine};
use crate::optimizer::run::{Run, Swap};
use crate::step::statistics::Counters;
use crate::step::status::Status;

/// `step` waits rather than queue more than this, so that memory stays flat.
const MAX_STEPS_IN_FLIGHT: usize = 64;

impl GpuOptimizer {
    /// Checks the description and allocates the tensors. The first step allocates their state and
    /// builds the pipelines.
    pub fn new(gpu: &Gpu, description: Description) -> Result<Self> {
        block_on(Self::new_async(gpu, description))
    }

    /// [`new`](Self::new) for a browser, which reports a failed allocation later.
    pub async fn new_async(gpu: &Gpu, description: Description) -> Result<Self> {
        description.check()?;
        let start = || {
            let backend = OnGpu::new(gpu, description.tensors.len())?;
            Self::start(description, backend)
        };
        let mut optimizer = faults::guarded(&gpu.device, "the tensors", start).await?;
        // The first tensors may stay without gradients, as long as one of them gets some.
        optimizer.run.records.iter_mut().for_each(|record| record.home.awaits_grads = false);
        Ok(optimizer)
    }
}

impl Backend for OnGpu {}

impl Engine for OnGpu {
    type Home = GpuHome;

    fn changed(&mut self, change: Change) {
        match change {
            Change::Numbers => self.settings = None,
            Change::Work => self.program_is_stale = true,
        }
    }

    fn step(&mut self, run: &mut Run<GpuHome>) -> Result<()> {
        let gpu = self.gpu.clone();
        if self.in_flight.len() == MAX_STEPS_IN_FLIGHT {
            let submission_index = self.in_flight.pop_front();
            faults::poll(&gpu.device, wgpu::PollType::Wait { submission_index, timeout: None })?;
        }
        let submission = faults::guarded_now(&gpu.device, "a step", || {
            gpu.submit(|encoder| self.record(run, encoder))
        })?;
        self.in_flight.extend(submission);
        Ok(())
    }

    fn wait(&self) -> Result<()> {
        faults::guarded_now(&self.gpu.device, "queued uploads", || Ok(self.gpu.queue.submit([])))?;
        self.gpu.wait()
    }

    fn void_recorded_steps(&mut self, run: &Run<GpuHome>) -> Result<()> {
        // Every step binds the control buffer, which this replaces with a copy.
        self.remove_records(run.records.len(), &[])
    }

    fn held_bytes(&self, _: &Run<GpuHome>) -> u64 {
        self.store.bytes() + self.shared.bytes() + self.program.as_ref().map_or(0, Program::bytes)
    }

    fn allocate(&mut self, run: &mut Run<GpuHome>, lot: Lot, positions: &[usize]) -> Result<()> {
        if lot == Lot::Tensor {
            self.make_room_for_records(run.records.len(), positions.len())?;
            for &position in positions {
                let borrows = Array::Grads.is_borrowed(run.description.tensors[position].storage);
                run.records[position].home.awaits_grads = borrows;
            }
        }
        for (position, segments) in self.new_segments(&run.description, lot, positions, true)? {
            run.records[position].home.lots[lot as usize] = segments;
        }
        Ok(())
    }

    fn release(&mut self, run: &mut Run<GpuHome>, lot: Lot, positions: &[usize]) {
        for &position in positions {
            run.records[position].home.lots[lot as usize].clear();
        }
        self.program_is_stale |= lot != Lot::Stash;
        self.store.sweep();
    }

    fn rehouse(
        &mut self,
        run: &mut Run<GpuHome>,
        new: &Description,
        lots: &[(Lot, Vec<usize>)],
    ) -> Result<()> {
        if !lots.is_empty() {
            let moved = self.start_move(run, new, lots, None);
            self.finish_move(run, moved)?;
        }
        Ok(())
    }

    async fn resize(
        &mut self,
        run: &mut Run<GpuHome>,
        new: &Description,
        positions: &[usize],
        origins: &[u32],
    ) -> Result<()> {
        let range = BufferRange::new(&self.gpu.filled(origins)?, 0, size_of_val(origins) as u64);
        self.resize_on_device(run, new, positions, &range).await
    }

    fn remove(&mut self, run: &mut Run<GpuHome>, positions: &[usize]) -> Result<()> {
        self.remove_records(run.records.len(), positions)
    }

    fn tidy(&mut self, run: &mut Run<GpuHome>) {
        self.compact(run);
    }

    fn swap(&mut self, run: &mut Run<GpuHome>, swap: Swap) -> Result<()> {
        let gpu = &self.gpu;
        let submit = || gpu.submit(|encoder| record_swap(gpu, &self.shared, run, swap, encoder));
        faults::guarded_now(&gpu.device, "a swap", submit).map(drop)
    }

    fn check_access(
        &self,
        run: &Run<GpuHome>,
        position: usize,
        array: Array,
        writes: bool,
    ) -> Result<()> {
        use wgpu::BufferUsages as Usage;
        let Some(range) = lent(run, position, array)? else { return Ok(()) };
        let tensor = &run.description.tensors[position];
        // Writing half a word means reading the other half first.
        let ragged =
            !run.description.coding(position, array).bytes(tensor.elements()).is_multiple_of(4);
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
        run: &Run<GpuHome>,
        spans: &[Span],
        sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let ranges = spans
            .iter()
            .flat_map(|span| run.records[span.tensor].home.ranges(&run.description, span));
        self.gpu.download(&ranges.collect::<Vec<_>>(), sink).await
    }

    fn write(&mut self, run: &mut Run<GpuHome>, span: &Span, mut bytes: &[u8]) -> Result<()> {
        for range in run.records[span.tensor].home.ranges(&run.description, span) {
            let part = bytes.split_off(..range.size as usize).expect("the bytes fill the span");
            let (words, half) = part.split_at(part.len() & !3);
            self.gpu.upload(&range.buffer, range.offset, words, &mut self.uploads)?;
            if !half.is_empty() {
                let last = BufferRange::new(&range.buffer, range.end() - 4, 4);
                let mut word =
                    match span.array.is_borrowed(run.description.tensors[span.tensor].storage) {
                        true => block_on(self.gpu.download_vec(last.clone()))?,
                        false => vec![0; 4],
                    };
                word[..half.len()].copy_from_slice(half);
                self.gpu.upload(&last.buffer, last.offset, &word, &mut self.uploads)?;
            }
        }
        Ok(())
    }

    async fn read_status(&self) -> Result<Status> {
        let range = BufferRange::new(&self.shared.control, 0, size_of::<Status>() as u64);
        Ok(bytemuck::pod_read_unaligned(&self.gpu.download_vec(range).await?))
    }

    fn write_status(&mut self, status: &Status) -> Result<()> {
        let Self { gpu, shared, uploads, .. } = self;
        gpu.upload(&shared.control, 0, bytemuck::bytes_of(status), uploads)?;
        gpu.upload(&shared.loss_scale, 0, bytemuck::bytes_of(&status.loss_scale), uploads)
    }

    async fn read_counters(
        &self,
        _: &Run<GpuHome>,
        positions: Range<usize>,
    ) -> Result<Vec<Counters>> {
        let (start, end) = (step_offset(positions.start), step_offset(positions.end));
        let range = BufferRange::new(&self.shared.control, start, end - start);
        Ok(StepRecord::read(&self.gpu.download_vec(range).await?))
    }

    fn write_counters(
        &mut self,
        _: &mut Run<GpuHome>,
        first: usize,
        counters: &[Counters],
    ) -> Result<()> {
        let records: Vec<_> = counters.iter().map(StepRecord::of).collect();
        self.gpu.upload(
            &self.shared.control,
            step_offset(first),
            bytemuck::cast_slice(&records),
            &mut self.uploads,
        )
    }

    fn write_mask(
        &mut self,
        run: &mut Run<GpuHome>,
        position: usize,
        visible: Option<&[u32]>,
    ) -> Result<()> {
        let upload = |flags: &[u32]| {
            let buffer = faults::guarded_now(&self.gpu.device, "a mask", || {
                self.gpu.constant("fusestep mask", flags)
            })?;
            Ok::<_, Error>(BufferRange::new(&buffer, 0, size_of_val(flags) as u64))
        };
        let range = visible.map(upload).transpose()?;
        self.set_mask(&mut run.records[position].home, range);
        Ok(())
    }

    fn has_mask(&self, run: &Run<GpuHome>, position: usize) -> bool {
        run.records[position].home.mask.is_some()
    }
}
