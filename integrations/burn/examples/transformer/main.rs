//! Trains a small Burn transformer on a text file, with fusestep's optimizer or with Burn's.

mod model;
mod optimizer;
mod training;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use burn::tensor::{Device, DeviceKind};
use clap::Parser;

use model::{CONTEXT, Transformer};
use optimizer::{LR, Optimizer, Rule};
use training::Run;

/// Trains a small transformer to predict the next byte of a text.
#[derive(Parser)]
struct Arguments {
    /// The text to learn.
    text: PathBuf,
    /// Stop when this many steps are done, counting those before a resume.
    #[arg(long, default_value_t = 200)]
    steps: u64,
    /// The learning rate.
    #[arg(long, default_value_t = LR)]
    lr: f64,
    /// Put the inner matrices under Muon, and leave the rest to AdamW.
    #[arg(long)]
    muon: bool,
    /// Use Burn's own optimizer, with the same options and starting weights.
    #[arg(long)]
    burn: bool,
    /// Continue from the checkpoint in this directory.
    #[arg(long)]
    resume: Option<PathBuf>,
    /// Save a checkpoint into this directory at the end.
    #[arg(long)]
    save: Option<PathBuf>,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let path = &arguments.text;
    let text = std::fs::read(path).with_context(|| format!("cannot read {path:?}"))?;
    ensure!(text.len() > CONTEXT, "{path:?} must be longer than {CONTEXT} bytes");
    ensure!((0.0..f64::INFINITY).contains(&arguments.lr), "--lr must be finite and at least 0");

    let device = Device::wgpu(DeviceKind::DefaultDevice).autodiff();
    device.seed(0);
    let model = Transformer::new(&device);
    let rule = if arguments.muon { Rule::Muon } else { Rule::AdamW };
    let optimizer =
        if arguments.burn { Optimizer::burn(rule) } else { Optimizer::fused(rule, &device)? };
    let mut run = Run::new(model, optimizer, arguments.lr);
    if let Some(directory) = &arguments.resume {
        run = run.load(directory)?;
    }
    // One batch's loss is noisy, so each line has the mean since the line before.
    let mut losses = Vec::new();
    let run = run.train(&text, arguments.steps, &device, |step, loss| {
        losses.push(loss);
        if step == 1 || step % 10 == 0 {
            let mean = losses.iter().sum::<f32>() / losses.len() as f32;
            println!("step {step:4}  loss {mean:.4}");
            losses.clear();
        }
    });
    arguments.save.map_or(Ok(()), |directory| run.save(&directory))
}
