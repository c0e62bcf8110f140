//! Loads a model's weights, shrinks them in two steps, and exports them for `transformers`.
//!
//! `cargo run --release --example weights -- MODEL_FOLDER OUT_FOLDER`

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use fusestep::{
    Backend, CpuOptimizer, Description, ExportOptions, Format, Gpu, GpuOptimizer, Optimizer, Sgd,
    Tensor, WeightsFile,
};

#[derive(Parser)]
struct Arguments {
    /// A folder as `save_pretrained` writes it
    model: PathBuf,
    /// The folder to write
    out: PathBuf,
    /// Put this before every name in the file
    #[arg(long, default_value = "")]
    prefix: String,
    /// Train only the tensors whose names end in this, and copy the others
    #[arg(long, default_value = "weight")]
    train: String,
    /// Export the moving average
    #[arg(long)]
    average: bool,
    /// Export the trained tensors in bf16
    #[arg(long)]
    bf16: bool,
    /// Use the CPU path
    #[arg(long)]
    cpu: bool,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let mut file = WeightsFile::open(&arguments.model)?;
    file.rename(|name| format!("{}{name}", arguments.prefix))?;

    // The gradients stay at zero, so each step only multiplies the weights by 0.99.
    let mut description = Description::new(Sgd { lr: 0.1, weight_decay: 0.1, ..Sgd::default() });
    description.options.ema_decay = arguments.average.then_some(0.5);
    for stored in file.tensors() {
        if stored.is_float() && stored.name().ends_with(&arguments.train) {
            description.add_tensor(Tensor::new(stored.name(), stored.shape()));
        }
    }
    if arguments.cpu {
        run(CpuOptimizer::new(description)?, &file, &arguments)
    } else {
        run(GpuOptimizer::new(&Gpu::open()?, description)?, &file, &arguments)
    }
}

fn run<B: Backend>(
    mut optimizer: Optimizer<B>,
    file: &WeightsFile,
    arguments: &Arguments,
) -> Result<()> {
    let start = Instant::now();
    let unmatched = optimizer.load_matching_weights(file)?;
    optimizer.wait()?;
    let (weights, others) = (optimizer.description().elements(), unmatched.extra.len());
    println!("Loaded {weights} weights in {:.2?}, and left {others} tensors.", start.elapsed());

    optimizer.step()?;
    optimizer.step()?;
    optimizer.wait()?;

    let Arguments { model, out, average, bf16, .. } = arguments;
    std::fs::create_dir_all(out)?;
    let start = Instant::now();
    let format = bf16.then_some(Format::Bf16);
    optimizer.export_weights(out, ExportOptions { average: *average, format, base: Some(file) })?;
    println!("Exported to {} in {:.2?}.", out.display(), start.elapsed());
    // Reading it whole first is safe even if both folders are the same.
    std::fs::write(out.join("config.json"), std::fs::read(model.join("config.json"))?)?;
    Ok(())
}
