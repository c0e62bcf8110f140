//! Fine-tunes a `model.safetensors` in stages: a new head, then an adapter too, then everything.
//! Kill it at any time; the same command goes on from the last checkpoint.
//!
//! ```sh
//! cargo run --release --example stages
//! ```

#[path = "../common/mod.rs"]
mod common;
mod network;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Parser;
use fusestep::{
    AdamW, Checkpoint, CpuOptimizer, Decay, Description, ExportOptions, Gpu, GpuOptimizer,
    LoadOptions, Schedule, StepOptions, WeightsFile,
};

use network::{Network, scattered, tensors};

/// Fine-tunes a small network in three stages, and goes on from its last checkpoint if it has one.
#[derive(Parser)]
struct Args {
    /// The folder for the checkpoint and the exported model.safetensors. The run starts from its
    /// pretrained/model.safetensors, which is made up if it is missing.
    #[arg(default_value = "target/stages")]
    folder: PathBuf,
}

const STAGE_STEPS: u32 = 300;
/// A stage holds a whole number of these.
const STEPS_BETWEEN_SAVES: u32 = 100;

fn main() -> Result<()> {
    fine_tune(&Gpu::open()?, &Args::parse().folder, |line| println!("{line}"))
}

fn fine_tune(gpu: &Gpu, folder: &Path, mut print: impl FnMut(String)) -> Result<()> {
    let checkpoint = folder.join("checkpoint.safetensors");
    let mut optimizer = match checkpoint.exists() {
        true => resume(gpu, &Checkpoint::open(&checkpoint)?)?,
        false => start(gpu, &pretrained(folder)?, 3 * STAGE_STEPS)?,
    };
    let done = optimizer.report()?.applied_steps;
    for step in (done..3 * STAGE_STEPS).step_by(STEPS_BETWEEN_SAVES as usize) {
        if step % STAGE_STEPS == 0 {
            begin_stage(&mut optimizer, step / STAGE_STEPS)?;
        }
        let loss = Network::new(&optimizer)?.train(&mut optimizer, STEPS_BETWEEN_SAVES)?;
        optimizer.save(&checkpoint)?;

        print(format!("step {:<4}  loss {loss:.5}", step + STEPS_BETWEEN_SAVES));
        let statistics = optimizer.statistics()?;
        for (id, tensor) in optimizer.description().tensors() {
            // A frozen tensor has none.
            let Some(norms) = statistics.get(id) else { continue };
            print(format!(
                "  {:<12}  gradient {:.1e}  weight {:.2}  update {:.1e}",
                tensor.name, norms.grad, norms.weight, norms.update
            ));
        }
    }
    optimizer.export_weights(folder, ExportOptions::default())?;
    print(format!("Exported {}.", folder.join("model.safetensors").display()));
    Ok(())
}

/// An optimizer for the pretrained body and a new head, which starts at zero.
fn start(gpu: &Gpu, pretrained: &WeightsFile, steps: u32) -> Result<GpuOptimizer> {
    let mut description = Description::new(AdamW { lr: 0.02, ..AdamW::default() });
    description.options = StepOptions {
        max_grad_norm: Some(0.1),
        schedule: Schedule { warmup_steps: 0, decay: Decay::Cosine { steps, end_factor: 0.1 } },
        statistics: true,
        ..StepOptions::default()
    };
    let [body, head, ..] = tensors();
    description.add_tensor(body);
    let mut optimizer = GpuOptimizer::new(gpu, description)?;
    optimizer.load_matching_weights(pretrained)?;
    optimizer.add_tensor(head)?;
    Ok(optimizer)
}

/// The checkpoint knows which tensors the run has by now, and which of them are frozen.
fn resume(gpu: &Gpu, checkpoint: &Checkpoint) -> Result<GpuOptimizer> {
    let mut optimizer = GpuOptimizer::new(gpu, checkpoint.description().clone())?;
    optimizer.load_from(checkpoint, LoadOptions::default())?;
    Ok(optimizer)
}

fn begin_stage(optimizer: &mut GpuOptimizer, stage: u32) -> Result<()> {
    let [body, _, down, up] = tensors();
    let body = optimizer.find(&body.name).context("the checkpoint is of another model")?;
    match stage {
        0 => optimizer.set_frozen(body, true)?,
        1 => {
            // With one half at zero, the adapter changes nothing at first.
            let group =
                optimizer.add_group(AdamW { lr: 0.01, weight_decay: 0.0, ..AdamW::default() })?;
            let first_weights = scattered(down.elements(), 3.0);
            let ids = optimizer.add_tensors([down.group(group), up.group(group)])?;
            optimizer.write_weights(ids[0], &first_weights)?;
        }
        _ => {
            optimizer.set_frozen(body, false)?;
            optimizer.set_lr_scale(body, 0.25)?;
        }
    }
    Ok(())
}

/// Stands in for a model that you would download.
fn pretrained(folder: &Path) -> Result<WeightsFile<'static>> {
    let path = folder.join("pretrained/model.safetensors");
    if !path.exists() {
        let [body, ..] = tensors();
        let weights = scattered(body.elements(), 2.0);
        let mut model = CpuOptimizer::new(Description::new(AdamW::default()))?;
        let body = model.add_tensor(body)?;
        model.write_weights(body, &weights)?;
        std::fs::create_dir_all(folder.join("pretrained"))
            .with_context(|| format!("cannot create {}", folder.display()))?;
        model.export_weights(&path, ExportOptions::default())?;
    }
    Ok(WeightsFile::open(path)?)
}
