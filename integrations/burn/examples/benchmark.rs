//! Times one step of Burn and of fusestep on the same device, from the call to completion.

#[allow(dead_code, reason = "only the model's tensors are used")]
#[path = "transformer/model.rs"]
mod model;
#[path = "transformer/optimizer.rs"]
mod optimizer;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn::module::{Initializer, ModuleVisitor, Param};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::DeviceKind;
use clap::Parser;

use model::Transformer;
use optimizer::{LR, Optimizer, Rule};

const WARM_UP_STEPS: u16 = 3;
/// The two optimizers must end this close, or the times would compare different work.
const TOLERANCE: f32 = 1e-4;

/// Times a step through the adapter beside Burn's own.
#[derive(Parser)]
struct Arguments {
    /// Timed steps for each optimizer and workload.
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u16).range(1..=10_000))]
    steps: u16,
    /// Time only the transformer, with its inner matrices under Muon in place of AdamW.
    #[arg(long)]
    muon: bool,
    /// Keep a clone of the model during each step, as `Learner` does.
    #[arg(long)]
    cloned: bool,
    /// Print one JSON object per measurement instead of a table.
    #[arg(long)]
    json: bool,
}

/// Makes new gradients, as a backward pass would, from the weights.
struct Gradients(GradientsParams);

impl ModuleVisitor for Gradients {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.0.register(param.id, param.val().without_autodiff().square() + 0.1);
    }
}

struct Values(Vec<f32>);

impl ModuleVisitor for Values {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.0.extend(param.to_data().iter::<f32>());
    }
}

struct Bench {
    arguments: Arguments,
    rule: Rule,
    rule_name: &'static str,
    device: Device,
    device_name: String,
}

impl Bench {
    /// The milliseconds of one step.
    fn time<M: Module>(&self, optimizer: &mut Optimizer, model: M) -> Result<(M, f64)> {
        let mut gradients = Gradients(GradientsParams::new());
        model.visit(&mut gradients);
        self.device.sync()?;
        let start = Instant::now();
        let clone = self.arguments.cloned.then(|| model.clone());
        let model = optimizer.step(LR, model, gradients.0);
        drop(clone);
        self.device.sync()?;
        Ok((model, start.elapsed().as_secs_f64() * 1e3))
    }

    /// The optimizers take turns, so that a change in the machine's speed falls on both.
    fn compare<M: Module>(&self, workload: &str, model: M) -> Result<()> {
        let (mut burn, mut fused) =
            (Optimizer::burn(self.rule), Optimizer::fused(self.rule, &self.device)?);
        let mut models = [model.clone(), model];
        let mut times = [Vec::new(), Vec::new()];
        for step in 0..WARM_UP_STEPS + self.arguments.steps {
            let [first, second] = models;
            let (first, burn_ms) = self.time(&mut burn, first)?;
            let (second, fused_ms) = self.time(&mut fused, second)?;
            models = [first, second];
            if step >= WARM_UP_STEPS {
                times[0].push(burn_ms);
                times[1].push(fused_ms);
            }
        }
        let [theirs, ours] = models.map(|model| {
            let mut values = Values(Vec::new());
            model.visit(&mut values);
            values.0
        });
        let agree =
            theirs.iter().zip(&ours).all(|(theirs, ours)| (theirs - ours).abs() <= TOLERANCE);
        ensure!(agree, "the optimizers' weights differ on {workload}");
        self.print(
            workload,
            times.map(|mut times| {
                times.sort_by(f64::total_cmp);
                times[times.len() / 2]
            }),
        );
        Ok(())
    }

    fn print(&self, workload: &str, [burn_ms, fused_ms]: [f64; 2]) {
        if !self.arguments.json {
            return println!(
                "| {workload} | {burn_ms:.2} | {fused_ms:.2} | {:.2}x |",
                burn_ms / fused_ms
            );
        }
        for (peer, median_ms) in [("burn", burn_ms), ("fusestep-burn", fused_ms)] {
            let line = serde_json::json!({
                "peer": peer, "rule": self.rule_name, "workload": workload, "device": self.device_name, "median_ms": median_ms,
            });
            println!("{line}");
        }
    }
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let device = Device::wgpu(DeviceKind::DefaultDevice).autodiff();
    fusestep_burn::attach(&device)?;
    let device_name = device.identity().context("the device has no name")?.name;
    let (rule, rule_name) =
        if arguments.muon { (Rule::Muon, "muon") } else { (Rule::AdamW, "adamw") };
    if !arguments.json {
        let fusion = if cfg!(feature = "fusion") { "on" } else { "off" };
        println!(
            "{rule_name} on {device_name}, fusion {fusion}; median of {} steps\n",
            arguments.steps
        );
        println!("| workload | Burn, ms | fusestep, ms | speed-up |\n| --- | --- | --- | --- |");
    }
    let tensors = |count: usize, len: usize| -> Vec<Param<Tensor<1>>> {
        (0..count)
            .map(|_| Initializer::Uniform { min: -1.0, max: 1.0 }.init([len], &device))
            .collect()
    };
    let bench = Bench { arguments, rule, rule_name, device: device.clone(), device_name };
    if rule == Rule::Muon {
        return bench.compare("transformer", Transformer::new(&device));
    }
    bench.compare("1000x1024", tensors(1000, 1024))?;
    bench.compare("transformer", Transformer::new(&device))?;
    bench.compare("1x16M", tensors(1, 1 << 24))
}
