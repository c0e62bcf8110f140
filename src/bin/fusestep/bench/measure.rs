//! Sets one case up on a device, checks it, and times it beside its ceiling.

use anyhow::{Context, Result, ensure};
use fusestep::verify::Check;
use fusestep::{Backend, CpuOptimizer, GpuOptimizer, KernelShape, Optimizer, Precision};
use rayon::prelude::*;
use serde::Serialize;

use super::case::{Case, shape_name};
use super::ceiling::{self, Ceiling, Traffic};
use super::timing::{self, Timestamps, wall_ms};
use super::workload::{Listing, Mask, zeros};
use crate::Mismatch;
use crate::device::{Device, Info};

/// How many of the ceiling's kernels go on from one trial turn to the timing proper.
const FINALISTS: usize = 2;

/// The result of one case, and a line of `--json`.
#[derive(Serialize)]
pub struct Record<'a> {
    #[serde(skip)]
    pub case: Case<'a>,
    rule: &'static str,
    mode: String,
    #[serde(flatten)]
    workload: Listing<'a>,
    #[serde(flatten)]
    pub device: Info,
    shape: Option<String>,
    pub median_ms: f64,
    pub quartiles_ms: [f64; 2],
    samples: usize,
    pub gpu_ms: Option<f64>,
    pub ceiling_ms: f64,
    ceiling_kernel: String,
    pub ceiling_share: f64,
    pub params_per_s: f64,
    bytes_moved: u64,
    pub gb_per_s: f64,
    pub copy_gb_per_s: f64,
    pub dispatches: usize,
    pub bytes_per_param: f64,
}

#[derive(Clone, Copy)]
enum Contestant {
    Step,
    StepByTimestamps,
    Ceiling(usize),
}

/// What differs between the backends.
trait Timed {
    fn step_ms(&mut self) -> Result<f64>;
    fn ceiling(&self, traffic: &Traffic) -> Result<Box<dyn Ceiling>>;
    fn copy_gb_per_s(&self) -> Result<f64>;

    fn count_dispatches(&mut self) -> Result<usize> {
        Ok(0)
    }

    /// A way to time a step by the device's clock, if it has one.
    fn device_clock(&self) -> Option<impl Fn(&mut Self) -> Result<f64> + use<Self>>;
}

impl Timed for CpuOptimizer {
    fn step_ms(&mut self) -> Result<f64> {
        wall_ms(|| Ok(self.step()?))
    }

    fn ceiling(&self, traffic: &Traffic) -> Result<Box<dyn Ceiling>> {
        Ok(Box::new(ceiling::cpu::Kernels::new(traffic)?))
    }

    fn copy_gb_per_s(&self) -> Result<f64> {
        ceiling::cpu::copy_gb_per_s()
    }

    fn device_clock(&self) -> Option<impl Fn(&mut Self) -> Result<f64> + use<>> {
        None::<fn(&mut Self) -> Result<f64>>
    }
}

impl Timed for GpuOptimizer {
    fn step_ms(&mut self) -> Result<f64> {
        wall_ms(|| {
            self.step()?;
            timing::wait(self.gpu())
        })
    }

    fn ceiling(&self, traffic: &Traffic) -> Result<Box<dyn Ceiling>> {
        Ok(Box::new(ceiling::gpu::Kernels::new(self.gpu(), traffic)?))
    }

    fn copy_gb_per_s(&self) -> Result<f64> {
        ceiling::gpu::copy_gb_per_s(self.gpu())
    }

    fn count_dispatches(&mut self) -> Result<usize> {
        Ok(self.dispatches()?)
    }

    fn device_clock(&self) -> Option<impl Fn(&mut Self) -> Result<f64> + use<>> {
        let (clock, gpu) = (Timestamps::new(self.gpu())?, self.gpu().clone());
        Some(move |this: &mut Self| clock.time(&gpu, |encoder| Ok(this.record(encoder)?)))
    }
}

/// Measures cases on one device, and remembers what they share.
pub struct Bench<'a> {
    device: &'a Device,
    seconds: f64,
    passed: Vec<(Check, Option<KernelShape>)>,
    copy_gb_per_s: Option<f64>,
}

impl<'a> Bench<'a> {
    pub fn new(device: &'a Device, seconds: f64) -> Self {
        Self { device, seconds, passed: Vec::new(), copy_gb_per_s: None }
    }

    pub fn measure<'c>(&mut self, case: &Case<'c>) -> Result<Record<'c>> {
        if !matches!(self.device, Device::Gpu(gpu) if !gpu.is_software()) {
            // Describing a million tensors takes most of a second, so try the size before that.
            let Precision { params, grads, .. } = case.mode.group.precision;
            let bytes = case.workload.params() as usize * (params.size() + grads.size());
            memmap2::MmapMut::map_anon(bytes)
                .with_context(|| format!("no room for {bytes} bytes of weights and gradients"))?;
        }
        // Allocating comes first, so that a size that is refused is refused at once.
        match self.device {
            Device::Cpu => {
                self.measure_on(&Device::Cpu, CpuOptimizer::new(case.description())?, case)
            }
            Device::Gpu(gpu) => {
                let gpu = gpu.clone().with_shape(case.shape.unwrap_or(gpu.shape()))?;
                let optimizer = GpuOptimizer::new(&gpu, case.description())?;
                self.measure_on(&Device::Gpu(gpu), optimizer, case)
            }
        }
    }

    fn check(&mut self, device: &Device, case: &Case) -> Result<()> {
        let key = (case.check(), case.shape);
        if !self.passed.contains(&key) {
            let comparison = device.check(&key.0)?;
            ensure!(comparison.passed(), Mismatch(comparison.to_string()));
            self.passed.push(key);
        }
        Ok(())
    }

    fn measure_on<'c, B: Backend>(
        &mut self,
        device: &Device,
        mut optimizer: Optimizer<B>,
        case: &Case<'c>,
    ) -> Result<Record<'c>>
    where
        Optimizer<B>: Timed,
    {
        self.check(device, case)?;
        let copy_gb_per_s = self.copy_gb_per_s.map_or_else(|| optimizer.copy_gb_per_s(), Ok)?;
        self.copy_gb_per_s = Some(copy_gb_per_s);
        let mask = case.workload.mask()?;
        fill(&mut optimizer, case, mask.as_ref())?;
        let traffic = Traffic::new(optimizer.description(), mask)?;
        let mut ceiling = optimizer.ceiling(&traffic)?;
        let finalists = finalists(&mut *ceiling)?;

        // The first step builds pipelines and touches the pages of the state.
        optimizer.step_ms()?;
        let clock = optimizer.device_clock();
        let mut contestants = vec![Contestant::Step];
        contestants.extend(finalists.iter().copied().map(Contestant::Ceiling));
        contestants.extend(clock.as_ref().map(|_| Contestant::StepByTimestamps));
        let samples = timing::interleave(&contestants, self.seconds, |who| match (who, &clock) {
            (Contestant::Ceiling(kernel), _) => ceiling.time(kernel),
            (Contestant::StepByTimestamps, Some(clock)) => clock(&mut optimizer),
            _ => optimizer.step_ms(),
        })?;
        let report = optimizer.report()?;
        ensure!(
            (report.skipped_steps, report.total_non_finite) == (0, 0),
            Mismatch(
                "steps were skipped or met non-finite gradients, so their times are void".into()
            )
        );

        let (step, by_timestamps) = (&samples[0], samples.get(1 + finalists.len()));
        let (ceiling_ms, kernel) = (samples[1..].iter().map(timing::Samples::median))
            .zip(finalists)
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .expect("a ceiling has kernels");
        let (median_ms, params) = (step.median(), case.workload.params());
        Ok(Record {
            case: *case,
            rule: case.rule(),
            mode: case.features(),
            workload: case.workload.listing(),
            device: device.info(),
            shape: case.shape.map(shape_name),
            median_ms,
            quartiles_ms: [0.25, 0.75].map(|share| step.quantile(share)),
            samples: step.count(),
            // Some drivers give no timestamps for empty passes.
            gpu_ms: by_timestamps.map(timing::Samples::median).filter(|&ms| ms > 0.0),
            ceiling_ms,
            ceiling_kernel: ceiling.names().swap_remove(kernel),
            ceiling_share: ceiling_ms / median_ms,
            params_per_s: params as f64 / median_ms * 1e3,
            bytes_moved: traffic.bytes(),
            gb_per_s: traffic.bytes() as f64 / median_ms / 1e6,
            copy_gb_per_s,
            dispatches: optimizer.count_dispatches()?,
            bytes_per_param: optimizer.held_bytes() as f64 / params as f64,
        })
    }
}

fn finalists(ceiling: &mut dyn Ceiling) -> Result<Vec<usize>> {
    let kernels = ceiling.names().len();
    let trial = |kernel| Ok((timing::best_of_turn(|| ceiling.time(kernel))?, kernel));
    let mut ranking = (0..kernels).map(trial).collect::<Result<Vec<_>>>()?;
    ranking.sort_by(|a, b| a.0.total_cmp(&b.0));
    Ok(ranking.into_iter().take(FINALISTS).map(|(_, kernel)| kernel).collect())
}

/// Writes random weights and gradients. Tensors take overlapping parts of one pool, which keeps
/// this short.
fn fill<B: Backend>(optimizer: &mut Optimizer<B>, case: &Case, mask: Option<&Mask>) -> Result<()> {
    const SLACK: usize = 1 << 16;
    let description = optimizer.description();
    let tensors: Vec<_> = description
        .tensors()
        .map(|(id, tensor)| (id, tensor.rows() as usize, tensor.elements() as usize))
        .collect();
    let mut pool: Vec<f32> = zeros(case.workload.largest() as usize + SLACK)?;
    pool.par_chunks_mut(SLACK).enumerate().for_each(|(index, part)| {
        let mut random = fastrand::Rng::with_seed(index as u64);
        part.fill_with(|| random.i32(..) as f32 / i32::MAX as f32);
    });
    let mut random = fastrand::Rng::with_seed(1);
    for &(id, _, elements) in &tensors {
        optimizer.write_weights(id, &pool[random.usize(..SLACK)..][..elements])?;
    }
    if let Some(scale) = case.mode.safe_loss_scale() {
        pool.par_iter_mut().for_each(|value| *value *= scale as f32);
    }
    let mut flags = mask.map(|mask| &mask.flags[..]);
    for (id, rows, elements) in tensors {
        optimizer.write_grads(id, &pool[random.usize(..SLACK)..][..elements])?;
        if let Some(flags) = &mut flags {
            optimizer.write_mask(id, flags.split_off(..rows))?;
        }
    }
    Ok(optimizer.wait()?)
}
