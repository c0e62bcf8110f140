//! Feeds a check's seeded data to an optimizer and to the reference, and compares them.

use super::changes::{change, check_swap, compare_statistics, first_difference, resize};
use super::check::{Check, Gradients};
use super::placement::Loan;
use crate::cpu::backend::CpuOptimizer;
use crate::error::Result;
use crate::formats::format::Format;
use crate::gpu::backend::GpuOptimizer;
use crate::gpu::device::Gpu;
use crate::model::precision::Precision;
use crate::optimizer::blocking::block_on;
use crate::optimizer::engine::Backend;
use crate::optimizer::handle::Optimizer;
use crate::optimizer::run::Swap;
use crate::step::status::Report;
use crate::validate::compare::comparison::{Comparison, Difference};
use crate::validate::compare::optimizers::{compare_async, compare_with_twin};
use crate::validate::compare::tolerance::f32_tolerance;
use crate::validate::reference::backend::Reference;

/// The step in which some gradients are not finite.
const SPOILT_STEP: usize = 2;

/// Random numbers that come out the same on every platform.
struct Random(fastrand::Rng);

impl Random {
    fn uniform(&mut self, len: u64, scale: f32) -> Vec<f32> {
        (0..len)
            .map(|_| self.0.i32(-(1 << 23)..1 << 23) as f32 / (1 << 23) as f32 * scale)
            .collect()
    }

    fn gradients(&mut self, kind: Gradients, step: usize, len: u64, loss_scale: f32) -> Vec<f32> {
        // The size of most gradients, and of one in each tensor that stands out.
        let (many, few) = match (kind, step % 4) {
            (Gradients::Ordinary, _) => (loss_scale, None),
            (Gradients::Huge, _) => (1e30, None),
            // They lie on both sides of the size from which squares are summed apart.
            (Gradients::Mixed, 0) => (4e12, Some(1e14)),
            (Gradients::Mixed, 1) => (1e10, Some(5e12)),
            // The norm is past the largest f32, and the factor that clips it is below the smallest.
            (Gradients::Mixed, _) if step % 8 < 4 => (1e38, Some(3e38)),
            (Gradients::Mixed, _) => (1e20, Some(3e38)),
        };
        let mut grads = self.uniform(len, many);
        if let Some((grad, few)) = grads.get_mut(len as usize / 3).zip(few) {
            *grad = few;
        }
        if step == SPOILT_STEP && len > 0 {
            // The first two are within full vectors on every backend, and the last is in a ragged end.
            for (at, value) in [(len / 4, f32::INFINITY), (len / 2, f32::NAN), (len - 1, -f32::NAN)]
            {
                grads[at as usize] = value;
            }
        }
        grads
    }
}

impl Check {
    /// Runs the check on `gpu`, with its placement, binding size and kernel shape.
    pub fn run_on(&self, gpu: &Gpu) -> Result<Comparison> {
        block_on(self.run_on_async(gpu))
    }

    /// [`run_on`](Self::run_on) without blocking.
    pub async fn run_on_async(&self, gpu: &Gpu) -> Result<Comparison> {
        let gpu = gpu.clone().with_shape(self.shape.unwrap_or(gpu.shape()))?;
        let gpu = gpu.with_binding_bytes(self.binding_bytes.unwrap_or(u64::MAX));
        let description = self.describe(self.placement.storage());
        let mut optimizer = GpuOptimizer::new_async(&gpu, description).await?;
        let loan = Loan::new(self.placement, &mut optimizer)?;
        let mut differences = self.run_async(optimizer).await?.differences;
        differences.extend(loan.check_guards(&gpu).await?);
        Ok(Comparison::new(differences))
    }

    /// Runs a new optimizer of [`description`](Self::description) beside the reference, and
    /// compares them. In narrow formats, whose noise would hide a small error, it is also held to
    /// the CPU path.
    pub fn run<B: Backend>(&self, optimizer: Optimizer<B>) -> Result<Comparison> {
        block_on(self.run_async(optimizer))
    }

    /// [`run`](Self::run) without blocking.
    pub async fn run_async<B: Backend>(&self, mut optimizer: Optimizer<B>) -> Result<Comparison> {
        let mut reference = Reference::new(self.description())?;
        let scales =
            self.drive(&mut reference, |reference, _| Ok(reference.report()?.loss_scale)).await?;
        self.drive(&mut optimizer, |_, step| Ok(scales[step])).await?;
        let mut differences = compare_async(&optimizer, &reference).await?.differences;
        differences
            .extend(self.compare_reports(optimizer.report_async().await?, reference.report()?));
        // A step either zeroes a gradient or leaves its bits alone.
        let ids: Vec<_> = reference.description().tensors().map(|(id, _)| id).collect();
        let (grads, expected) =
            (optimizer.read_grads_async(&ids).await?, reference.read_grads(&ids)?);
        differences.extend(first_difference(
            reference.description(),
            "gradients",
            &grads,
            &expected,
        ));
        differences.extend(compare_statistics(&optimizer, &reference, self.group.precision).await?);
        let swaps = [
            self.options.ema_decay.map(|_| Swap::Average),
            self.group.rule.has_evaluation_weights().then_some(Swap::Evaluation),
        ];
        for swap in swaps.into_iter().flatten() {
            let format = optimizer.description().first_group().precision.params;
            differences.extend(check_swap(&mut optimizer, swap, format).await?);
        }
        let has_twin = cfg!(feature = "cpu-muon") || !self.group.rule.needs_matrices();
        if has_twin && self.group.precision != Precision::default() {
            let mut twin = CpuOptimizer::new(self.description())?;
            self.drive(&mut twin, |_, step| Ok(scales[step])).await?;
            differences.extend(compare_with_twin(&optimizer, &twin, &reference).await?);
        }
        Ok(Comparison::new(differences))
    }

    /// The numbers that differ. Clipping, and rules that divide by the gradient's size, would hide
    /// a wrong loss scale from the weights.
    fn compare_reports(&self, got: Report, expected: Report) -> impl Iterator<Item = Difference> {
        let rounded = f32_tolerance(self.steps);
        let numbers = |report: Report| {
            [
                ("applied_steps", report.applied_steps.into(), 0.0),
                ("skipped_steps", report.skipped_steps.into(), 0.0),
                ("total_non_finite", report.total_non_finite.into(), 0.0),
                ("invalid_rows", report.invalid_rows.into(), 0.0),
                ("loss_scale", report.loss_scale.into(), 0.0),
                ("grad_norm", report.grad_norm.unwrap_or(0.0), rounded),
            ]
        };
        let pairs = numbers(got).into_iter().zip(numbers(expected));
        pairs
            .map(|((name, got, tolerance), (_, expected, _))| {
                Difference::of("report", name, got, expected, tolerance)
            })
            .filter(|difference| difference.severity() > 1.0)
    }

    /// Feeds the same seeded data to any optimizer. `loss_scale` gives the scale for each step,
    /// and those are returned.
    async fn drive<B: Backend>(
        &self,
        optimizer: &mut Optimizer<B>,
        loss_scale: impl Fn(&Optimizer<B>, usize) -> Result<f32>,
    ) -> Result<Vec<f32>> {
        let mut random = Random(fastrand::Rng::with_seed(1));
        let ids: Vec<_> = optimizer.description().tensors().map(|(id, _)| id).collect();
        // The noise of narrow weights grows with their size, and must not drown the updates.
        let size = if self.group.precision.params == Format::F32 { 1.0 } else { 1.0 / 16.0 };
        for &id in &ids {
            let elements = optimizer.description().tensor(id)?.elements();
            optimizer.write_weights(id, &random.uniform(elements, size))?;
        }
        let mut scales = Vec::new();
        for step in 0..self.steps as usize {
            scales.push(loss_scale(optimizer, step)?);
            if self.resizes && step == self.steps as usize / 2 {
                resize(optimizer, ids[0], &mut random.0).await?;
            }
            if self.changes {
                change(optimizer, self.group, step)?;
            }
            for tensor in optimizer.description().tensors.clone() {
                let id = tensor.id();
                let grads = random.gradients(self.gradients, step, tensor.elements(), scales[step]);
                optimizer.write_grads(id, &grads)?;
                optimizer.set_frozen(id, tensor.name == "resting" && step % 3 == 1)?;
                if self.rows && tensor.shape.len() > 1 {
                    let visible: Vec<u32> = (0..tensor.rows()).map(|_| random.0.u32(..2)).collect();
                    let rates: Vec<f32> = random
                        .uniform(tensor.row_len(), 0.5)
                        .iter()
                        .map(|draw| 1.0 + draw)
                        .collect();
                    optimizer
                        .write_mask(id, self.group.rule.supports_rows().then_some(&visible))?;
                    optimizer.set_column_rates(id, Some(&rates))?;
                }
            }
            optimizer.step()?;
        }
        Ok(scales)
    }
}
