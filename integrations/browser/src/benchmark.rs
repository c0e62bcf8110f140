//! Times steps to completion by the page's clock.

use std::fmt;

use anyhow::{Result, ensure};
use fusestep::{AdamW, Description, Gpu, GpuOptimizer, Group, Precision, Tensor};

use crate::milliseconds;

/// Browsers coarsen their clock, and a wait is a round trip between processes. A batch of steps
/// this long hides both.
const BATCH_MILLISECONDS: f64 = 100.0;
const BATCHES: usize = 5;

/// AdamW on equal tensors.
#[derive(Clone, Copy)]
pub struct Workload {
    tensors: usize,
    elements: usize,
    precision: Precision,
}

pub fn workloads() -> impl Iterator<Item = Workload> {
    [(1000, 1024), (1, 1 << 22)].into_iter().flat_map(|(tensors, elements)| {
        [Precision::default(), Precision::BF16, Precision::COMPACT].map(|precision| Workload {
            tensors,
            elements,
            precision,
        })
    })
}

impl fmt::Display for Workload {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} × {}, {}", self.tensors, self.elements, self.precision)
    }
}

impl Workload {
    pub async fn time(self, gpu: &Gpu) -> Result<String> {
        let mut optimizer = self.optimizer(gpu).await?;
        // The first step builds the pipelines.
        batch(&mut optimizer, 1).await?;
        let (mut steps, mut taken, mut times) = (1, 1, Vec::new());
        while times.len() < BATCHES {
            let elapsed = batch(&mut optimizer, steps).await?;
            taken += steps;
            if times.is_empty() && elapsed < BATCH_MILLISECONDS {
                // An invalid step costs nothing, so the batch would grow without end.
                let applied = optimizer.report_async().await?.applied_steps;
                ensure!(applied == taken, "only {applied} of {taken} steps were applied");
                steps *= 2;
            } else {
                times.push(elapsed / f64::from(steps));
            }
        }
        times.sort_by(f64::total_cmp);
        let median = times[BATCHES / 2];
        let rate = (self.tensors * self.elements) as f64 / median / 1e3;
        let decimals = if median < 10.0 { 3 } else { 0 };
        Ok(format!("{median:.decimals$} ms a step, {rate:.0} million parameters a second"))
    }

    async fn optimizer(self, gpu: &Gpu) -> Result<GpuOptimizer> {
        let group = Group::new(AdamW::default()).precision(self.precision);
        let mut description = Description::new(group);
        let ids: Vec<_> = (0..self.tensors)
            .map(|index| description.add_tensor(Tensor::new(index.to_string(), [self.elements])))
            .collect();
        let mut optimizer = GpuOptimizer::new_async(gpu, description).await?;
        let mut random = fastrand::Rng::with_seed(1);
        let pattern: Vec<f32> = (0..1024).map(|_| random.f32() - 0.5).collect();
        let grads = pattern.repeat(self.elements / pattern.len());
        ids.into_iter().try_for_each(|id| optimizer.write_grads(id, &grads))?;
        Ok(optimizer)
    }
}

/// The milliseconds from the first of `steps` until the device has finished the last.
async fn batch(optimizer: &mut GpuOptimizer, steps: u32) -> Result<f64> {
    let start = milliseconds();
    (0..steps).try_for_each(|_| optimizer.step())?;
    optimizer.wait_async().await?;
    Ok(milliseconds() - start)
}
