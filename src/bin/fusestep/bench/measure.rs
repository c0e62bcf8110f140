//! Sets one case up on a device, checks it, and times it beside its ceiling.

use anyhow::{Context, Result, ensure};
use fusestep::verify::Check;
use fusestep::{Backend, CpuOptimizer, Gpu, GpuOptimizer, KernelShape, Optimizer, Precision};

use super::case::{Case, shape_name};
use super::ceiling::product::PlainProduct;
use super::ceiling::{self, Ceiling, Traffic};
use super::check;
use super::data::Data;
use super::rank_one;
use super::record::{CACHE_BYTES, Record};
use super::submit::{self, Times, Timestamps};
use super::timing::{self, Samples, Trial, wall_ms};
use crate::Mismatch;
use crate::device::Device;

/// How many of the ceiling's kernels go on from their trial to the timing proper.
const FINALISTS: usize = 2;

#[derive(Clone, Copy)]
enum Contestant {
    /// As many steps as fill a submit.
    Steps,
    /// One call of `step`, and the wait for it.
    Latency,
    Ceiling(usize, Trial),
}

/// What differs between the backends.
trait Timed {
    /// The most steps in one sample. With 1, every sample is a latency.
    const MAX_REPEATS: u32;

    /// A way to time several steps in a row.
    fn stopwatch(&self) -> impl Fn(&mut Self, u32) -> Result<Times> + use<Self>;
    fn latency_ms(&mut self) -> Result<f64>;
    fn ceiling(&self, traffic: &Traffic) -> Result<Box<dyn Ceiling>>;
    fn plain_product(&self, operations: u64) -> Result<PlainProduct>;
    fn copy_gb_per_s(&self) -> Result<f64>;
    fn count_dispatches(&mut self) -> Result<usize>;
}

impl Timed for CpuOptimizer {
    // There is no submit whose cost several steps could share.
    const MAX_REPEATS: u32 = 1;

    fn stopwatch(&self) -> impl Fn(&mut Self, u32) -> Result<Times> + use<> {
        |this, _| Ok(Times { run_ms: this.latency_ms()?, host_ms: None, device_ms: None })
    }

    fn latency_ms(&mut self) -> Result<f64> {
        wall_ms(|| Ok(self.step()?))
    }

    fn ceiling(&self, traffic: &Traffic) -> Result<Box<dyn Ceiling>> {
        Ok(Box::new(ceiling::cpu::Kernels::new(traffic)?))
    }

    fn plain_product(&self, operations: u64) -> Result<PlainProduct> {
        Ok(PlainProduct::on_cpu(operations))
    }

    fn copy_gb_per_s(&self) -> Result<f64> {
        ceiling::cpu::copy_gb_per_s()
    }

    fn count_dispatches(&mut self) -> Result<usize> {
        Ok(0)
    }
}

impl Timed for GpuOptimizer {
    const MAX_REPEATS: u32 = submit::MAX_REPEATS;

    fn stopwatch(&self) -> impl Fn(&mut Self, u32) -> Result<Times> + use<> {
        // Every step writes the buffer that holds the loss scale.
        let clock = Timestamps::new(self.gpu(), &self.loss_scale_range());
        let gpu = self.gpu().clone();
        move |this, steps| {
            submit::time(&gpu, steps, clock.as_ref(), |encoder| Ok(this.record(encoder)?))
        }
    }

    fn latency_ms(&mut self) -> Result<f64> {
        wall_ms(|| {
            self.step()?;
            submit::wait(self.gpu())
        })
    }

    fn ceiling(&self, traffic: &Traffic) -> Result<Box<dyn Ceiling>> {
        Ok(Box::new(ceiling::gpu::Kernels::new(self.gpu(), traffic)?))
    }

    fn plain_product(&self, operations: u64) -> Result<PlainProduct> {
        PlainProduct::on_gpu(self.gpu(), operations)
    }

    fn copy_gb_per_s(&self) -> Result<f64> {
        ceiling::gpu::copy_gb_per_s(self.gpu())
    }

    fn count_dispatches(&mut self) -> Result<usize> {
        Ok(self.dispatches()?)
    }
}

fn gpu_optimizer(gpu: &Gpu, case: &Case) -> Result<GpuOptimizer> {
    let gpu = gpu.clone().with_shape(case.shape.unwrap_or(gpu.shape()))?;
    Ok(GpuOptimizer::new(&gpu, case.description())?)
}

/// Times a case that has passed its checks once more, in new memory and without its ceiling.
pub fn time_again(gpu: &Gpu, case: &Case, seconds: f64) -> Result<f64> {
    let mut optimizer = gpu_optimizer(gpu, case)?;
    Data::write_grads(&mut optimizer, case)?.write_weights(&mut optimizer)?;
    // The first step touches the pages of the state.
    optimizer.latency_ms()?;
    let stopwatch = optimizer.stopwatch();
    let mut ms_each = |steps| Ok(stopwatch(&mut optimizer, steps)?.run_ms);
    let steps = timing::trial(GpuOptimizer::MAX_REPEATS, &mut ms_each)?.repeats;
    timing::median_alone(seconds, || ms_each(steps))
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
                let optimizer = gpu_optimizer(gpu, case)?;
                self.measure_on(&Device::Gpu(optimizer.gpu().clone()), optimizer, case)
            }
        }
    }

    /// The longer and stricter check on small tensors, once for each mode and shape.
    fn check_arithmetic(&mut self, device: &Device, case: &Case) -> Result<()> {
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
        // The workload's own check comes first, so that a tool which captures shaders from a
        // driver gets the timed ones first.
        let operations = case.product_operations();
        if operations.is_some() {
            rank_one::run(&mut optimizer, case)?;
        }
        let data = Data::write_grads(&mut optimizer, case)?;
        match operations {
            Some(_) => (1..check::STEPS).try_for_each(|_| optimizer.step())?,
            None => check::run(&mut optimizer, &data)?,
        }
        self.check_arithmetic(device, case)?;
        let mask = data.write_weights(&mut optimizer)?;

        let copy_gb_per_s = self.copy_gb_per_s.map_or_else(|| optimizer.copy_gb_per_s(), Ok)?;
        self.copy_gb_per_s = Some(copy_gb_per_s);
        let traffic = Traffic::new(optimizer.description(), mask)?;
        let mut ceiling = match operations {
            Some(operations) => Box::new(optimizer.plain_product(operations)?),
            None => optimizer.ceiling(&traffic)?,
        };
        let race = race(&mut optimizer, &mut *ceiling, self.seconds)?;

        let (median_ms, params) = (race.steps.median(), case.workload.params());
        let median_of = |time: fn(&Times) -> Option<f64>| {
            Samples::new(race.submits.iter().filter_map(time)).map(|samples| samples.median())
        };
        Ok(Record {
            case: *case,
            rule: case.rule(),
            mode: case.features(),
            device: device.info(),
            shape: case.shape.map(shape_name),
            median_ms,
            quartiles_ms: [0.25, 0.75].map(|share| race.steps.quantile(share)),
            samples: race.steps.count(),
            steps_per_submit: race.steps_per_submit,
            latency_ms: race.latency_ms.unwrap_or(median_ms),
            host_ms: median_of(|times| times.host_ms),
            gpu_ms: median_of(|times| times.device_ms),
            ceiling_ms: race.ceiling_ms,
            ceiling_kernel: ceiling.names().swap_remove(race.ceiling_kernel),
            ceiling_share: race.ceiling_ms / median_ms,
            params_per_s: params as f64 / median_ms * 1e3,
            bytes_moved: traffic.bytes_moved(),
            gb_per_s: traffic.bytes_moved() as f64 / median_ms / 1e6,
            copy_gb_per_s,
            gflop_per_s: operations.map(|count| count as f64 / median_ms / 1e6),
            product_gflop_per_s: operations.map(|count| count as f64 / race.ceiling_ms / 1e6),
            bytes_touched: traffic.bytes_touched(),
            fits_cache: traffic.bytes_touched() < CACHE_BYTES,
            dispatches: optimizer.count_dispatches()?,
            bytes_per_param: optimizer.held_bytes() as f64 / params as f64,
            workload: case.workload.listing(),
        })
    }
}

/// The times of a step and of its ceiling, taken in turns.
struct Race {
    steps: Samples,
    steps_per_submit: u32,
    /// The other clocks' view of the same steps.
    submits: Vec<Times>,
    latency_ms: Option<f64>,
    ceiling_ms: f64,
    ceiling_kernel: usize,
}

fn race<B: Backend>(
    optimizer: &mut Optimizer<B>,
    ceiling: &mut dyn Ceiling,
    seconds: f64,
) -> Result<Race>
where
    Optimizer<B>: Timed,
{
    let max_repeats = <Optimizer<B>>::MAX_REPEATS;
    let kernels = 0..ceiling.names().len();
    let trial = |kernel| Ok((kernel, timing::trial(max_repeats, |n| ceiling.time(kernel, n))?));
    let mut finalists = kernels.map(trial).collect::<Result<Vec<_>>>()?;
    finalists.sort_by(|a, b| a.1.ms_each.total_cmp(&b.1.ms_each));
    finalists.truncate(FINALISTS);

    let (stopwatch, mut steps_taken) = (optimizer.stopwatch(), u64::from(check::STEPS));
    let Trial { repeats: steps_per_submit, .. } = timing::trial(max_repeats, |steps| {
        steps_taken += u64::from(steps);
        Ok(stopwatch(optimizer, steps)?.run_ms)
    })?;

    let mut contestants = vec![Contestant::Steps];
    contestants.extend(finalists.iter().map(|&(kernel, trial)| Contestant::Ceiling(kernel, trial)));
    contestants.extend((max_repeats > 1).then_some(Contestant::Latency));
    let mut submits = Vec::new();
    let samples = timing::interleave(&contestants, seconds, |contestant| match contestant {
        Contestant::Steps => {
            steps_taken += u64::from(steps_per_submit);
            let times = stopwatch(optimizer, steps_per_submit)?;
            submits.extend(times.host_ms.map(|_| times));
            Ok(times.run_ms)
        }
        Contestant::Latency => {
            steps_taken += 1;
            optimizer.latency_ms()
        }
        Contestant::Ceiling(kernel, trial) => ceiling.time(kernel, trial.repeats),
    })?;
    check::all_applied(optimizer, steps_taken).context("the times are void")?;

    let mut samples = samples.into_iter();
    let steps = samples.next().expect("the steps come first");
    let (ceiling_kernel, ceiling_ms) = (finalists.iter().zip(&mut samples))
        .map(|(&(kernel, _), samples)| (kernel, samples.median()))
        .min_by(|a, b| a.1.total_cmp(&b.1))
        .expect("a ceiling has kernels");
    let latency_ms = samples.next().map(|samples| samples.median());
    Ok(Race { steps, steps_per_submit, submits, latency_ms, ceiling_ms, ceiling_kernel })
}
