//! Trains a small Burn transformer on a text file, with fusestep's AdamW or with Burn's.

mod model;
mod optimizer;
mod training;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use burn::tensor::{Device, DeviceKind};
use clap::Parser;

use model::{CONTEXT, Transformer};
use optimizer::Optimizer;
use training::Run;

/// Trains a small transformer to predict the next byte of a text.
#[derive(Parser)]
struct Arguments {
    /// The text to learn.
    text: PathBuf,
    /// Stop when this many steps are done, counting those before a resume.
    #[arg(long, default_value_t = 200)]
    steps: u64,
    /// Use Burn's own AdamW, with the same options and starting weights.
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

    let device = Device::wgpu(DeviceKind::DefaultDevice).autodiff();
    device.seed(0);
    let model = Transformer::new(&device);
    let optimizer = if arguments.burn { Optimizer::burn() } else { Optimizer::fused(&device)? };
    let mut run = Run::new(model, optimizer);
    if let Some(directory) = &arguments.resume {
        run = run.load(directory)?;
    }
    let run = run.train(&text, arguments.steps, &device, |step, loss| {
        if step == 1 || step % 10 == 0 {
            println!("step {step:4}  loss {loss:.4}");
        }
    });
    arguments.save.map_or(Ok(()), |directory| run.save(&directory))
}
