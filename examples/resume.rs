//! Continues any checkpoint on the CPU, such as one that JavaScript has saved, and saves the result.
//! The loss is half the sum of the squared weights, so each weight is its own gradient.
//!
//! ```sh
//! cargo run --release --example resume -- saved.safetensors later.safetensors --steps 10
//! ```

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use fusestep::{Checkpoint, CpuOptimizer, LoadOptions};

/// Continues a checkpoint, pulling every weight toward zero.
#[derive(Parser)]
struct Args {
    /// A checkpoint that holds its weights.
    from: PathBuf,
    /// Where to save the next one.
    to: PathBuf,
    /// The steps in between.
    #[arg(long, default_value_t = 10)]
    steps: u32,
}

fn main() -> Result<()> {
    let Args { from, to, steps } = Args::parse();
    let checkpoint = Checkpoint::open(from)?;
    let mut optimizer = CpuOptimizer::new(checkpoint.description().clone())?;
    optimizer.load_from(&checkpoint, LoadOptions::default())?;
    for _ in 0..steps {
        for (id, _) in checkpoint.description().tensors() {
            optimizer.write_grads(id, &optimizer.read_weights(id)?)?;
        }
        optimizer.step()?;
    }
    Ok(optimizer.save(to)?)
}
