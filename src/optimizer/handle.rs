//! The optimizer, its step and its reports.

use super::blocking::block_on;
use super::engine::Backend;
use super::run::{Record, Run, Swap};
use crate::error::Result;
use crate::model::description::Description;
use crate::model::group::GroupId;
use crate::model::layout::Lot;
use crate::model::tensor::TensorId;
use crate::step::statistics::{Statistics, report};
use crate::step::status::{Report, Status};

/// Tensors, their state and the step that updates them.
///
/// Make a [`GpuOptimizer`](crate::GpuOptimizer), a [`CpuOptimizer`](crate::CpuOptimizer) or a
/// [`Reference`](crate::Reference). Calls that wait for the device have `_async` forms, which
/// are the ones to use in a browser.
#[derive(Debug)]
pub struct Optimizer<B: Backend> {
    pub(crate) run: Run<B::Home>,
    pub(crate) backend: B,
}

impl<B: Backend> Optimizer<B> {
    /// `backend` holds nothing yet, and `description` has been checked.
    pub(crate) fn start(mut description: Description, mut backend: B) -> Result<Self> {
        for (id, group) in (0..).map(GroupId).zip(&mut description.groups) {
            *group = group.map(|group| backend.adapt_group(id, group));
        }
        description.tensors = description.tensors.into_iter().map(B::adapt_tensor).collect();
        backend.write_status(&Status::new(&description.options))?;
        let run = Run {
            records: description.tensors.iter().map(Record::new).collect(),
            elements: description.elements(),
            description,
            origin: None,
            half_loaded: false,
            swapped: Swap::Back,
            awaits_weights: Default::default(),
        };
        let mut optimizer = Self { run, backend };
        optimizer.house(0)?;
        Ok(optimizer)
    }

    /// Allocates the tensors from position `first` on, which are new.
    pub(crate) fn house(&mut self, first: usize) -> Result<()> {
        let positions: Vec<_> = (first..self.run.records.len()).collect();
        self.backend.allocate(&mut self.run, Lot::Tensor, &positions)?;
        self.backend.allocate(&mut self.run, Lot::Copies, &positions)
    }

    /// The groups, tensors and options as they are now.
    pub fn description(&self) -> &Description {
        &self.run.description
    }

    /// The tensor called `name`.
    pub fn find(&self, name: &str) -> Option<TensorId> {
        self.description().find(name)
    }

    /// Updates every tensor that has a gradient. On a GPU this submits the work and returns,
    /// waiting only when the device is many steps behind.
    pub fn step(&mut self) -> Result<()> {
        self.step_with("step", B::step)
    }

    /// What surrounds every way to take a step. `action` says which way it is.
    pub(crate) fn step_with(
        &mut self,
        action: &'static str,
        step: impl FnOnce(&mut B, &mut Run<B::Home>) -> Result<()>,
    ) -> Result<()> {
        self.run.check_whole(action)?;
        step(&mut self.backend, &mut self.run)?;
        self.run.awaits_weights.clear();
        Ok(())
    }

    /// Waits until all submitted steps are done.
    pub fn wait(&self) -> Result<()> {
        self.backend.wait()
    }

    /// [`wait`](Self::wait) without blocking.
    pub async fn wait_async(&self) -> Result<()> {
        // A read queues behind all earlier work.
        self.backend.read_status().await.map(drop)
    }

    /// How the last submitted step went. Waits for it.
    pub fn report(&self) -> Result<Report> {
        block_on(self.report_async())
    }

    /// [`report`](Self::report) without blocking.
    pub async fn report_async(&self) -> Result<Report> {
        let status = self.backend.read_status().await?;
        let tensors = if status.needs_counters() { self.run.records.len() } else { 0 };
        Ok(report(&status, &self.backend.read_counters(&self.run, 0..tensors).await?))
    }

    /// Each tensor's norms in the last submitted step, if that kept
    /// [`statistics`](crate::StepOptions::statistics). Waits for it.
    pub fn statistics(&self) -> Result<Statistics> {
        block_on(self.statistics_async())
    }

    /// [`statistics`](Self::statistics) without blocking.
    pub async fn statistics_async(&self) -> Result<Statistics> {
        let (status, records) = (self.backend.read_status().await?, &self.run.records);
        let counters = self.backend.read_counters(&self.run, 0..records.len()).await?;
        Ok(Statistics::new(&status, records.iter().map(|record| record.id).zip(counters)))
    }

    /// The bytes allocated for tensors, state and tables. Borrowed memory does not count, and a
    /// tensor has no state until it first trains.
    pub fn held_bytes(&self) -> u64 {
        self.backend.held_bytes(&self.run)
    }

    /// `resize_rows`, with origins from the host.
    pub(crate) async fn resize_from_host(
        &mut self,
        ids: &[TensorId],
        origins: &[u32],
    ) -> Result<()> {
        let resize = async |backend: &mut B, run: &mut _, new: &_, positions: &_| {
            backend.resize(run, new, positions, origins).await
        };
        self.resize_with(ids, origins.len() as u64, resize).await
    }

    /// Checks a resize to that many rows, and has `resize` do it as [`Engine::resize`] does.
    pub(crate) async fn resize_with(
        &mut self,
        ids: &[TensorId],
        rows: u64,
        resize: impl AsyncFnOnce(&mut B, &mut Run<B::Home>, &Description, &[usize]) -> Result<()>,
    ) -> Result<()> {
        self.run.check_unswapped("resize")?;
        let positions = self.description().distinct_positions(ids)?;
        let resized = self.description().resized(&positions, rows)?;
        if !positions.is_empty() {
            resize(&mut self.backend, &mut self.run, &resized, &positions).await?;
            self.run.replace_description(resized);
            self.backend.tidy(&mut self.run);
        }
        Ok(())
    }
}
