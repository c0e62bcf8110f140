//! Trains two small models in each storage mode, and prints how far their final loss is from f32.
//! The picture network runs on the GPU and the language model on the CPU.
//!
//! ```sh
//! cargo run --release --example precision
//! ```

#[path = "../common/mod.rs"]
mod common;
mod language;
#[path = "../picture/network.rs"]
mod network;
mod text;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum, value_parser};
use fusestep::{
    AdamW, DynamicScale, Format, Gpu, Group, LossScale, Precision, Rounding, StateFormat,
    StepOptions,
};

use common::picture::Picture;
use network::Network;
use text::Text;

const BETA2: [f64; 2] = [0.999, 0.95];

/// Compares the final loss of AdamW in each storage mode with that in f32.
#[derive(Parser)]
struct Args {
    /// Train only this model.
    #[arg(long)]
    model: Option<Model>,
    /// A PNG for the picture network, in place of a generated one.
    #[arg(long)]
    picture: Option<PathBuf>,
    /// A file for the language model, in place of generated text. Its first 16 MiB are used.
    #[arg(long)]
    text: Option<PathBuf>,
    /// Steps in each run of the picture network.
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
    picture_steps: u32,
    /// Steps in each run of the language model.
    #[arg(long, default_value_t = 2000, value_parser = value_parser!(u32).range(1..))]
    language_steps: u32,
    /// Compare only these modes with f32.
    #[arg(long, value_parser = modes().map(|(name, _)| name))]
    mode: Vec<String>,
    /// Runs in each mode. One seed gives every mode the same first weights and batches.
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(2..))]
    seeds: u32,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Model {
    Picture,
    Language,
}

/// f32 comes first. The last mode loses small updates, and shows what harm looks like.
fn modes() -> [(&'static str, Precision); 8] {
    let wide = Precision::default();
    let master = |format| Precision { params: format, grads: format, master_weights: true, ..wide };
    [
        ("f32", wide),
        ("bf16 state", Precision { state: StateFormat::Bf16, ..wide }),
        ("int8 state", Precision { state: StateFormat::Int8, ..wide }),
        ("all bf16", Precision::BF16),
        ("bf16, int8 state", Precision::COMPACT),
        ("bf16, master weights", master(Format::Bf16)),
        ("f16, master weights", master(Format::F16)),
        ("all bf16, to nearest", Precision { rounding: Rounding::Nearest, ..Precision::BF16 }),
    ]
}

fn settings(precision: Precision, beta2: f64, steps: u32, seed: u32) -> (Group, StepOptions) {
    let rule = AdamW { lr: 0.01, betas: (0.9, beta2), ..AdamW::default() };
    // Small gradients would vanish in f16.
    let loss_scale =
        (precision.grads == Format::F16).then(|| LossScale::Dynamic(DynamicScale::default()));
    (
        Group::new(rule).precision(precision),
        StepOptions { loss_scale, ..network::options(steps, seed) },
    )
}

/// Returns the loss over the whole picture.
fn train_network(
    gpu: &Gpu,
    picture: &Picture,
    group: Group,
    options: StepOptions,
    steps: u32,
) -> Result<f64> {
    const STEPS_PER_SUBMIT: u32 = 1000;
    let mut network = Network::new(gpu, picture, group, options)?;
    let mut left = steps;
    while left > STEPS_PER_SUBMIT {
        network.train(STEPS_PER_SUBMIT)?;
        left -= STEPS_PER_SUBMIT;
    }
    Ok(network.train(left)?.loss(picture))
}

/// The mean loss, and its distance from the baseline's with the standard error of the pairs.
fn summary(losses: &[f64], baseline: &[f64]) -> String {
    let count = losses.len() as f64;
    let [mean, base] = [losses, baseline].map(|losses| losses.iter().sum::<f64>() / count);
    let squares: f64 =
        losses.iter().zip(baseline).map(|(a, b)| (a - b - (mean - base)).powi(2)).sum();
    let error = (squares / (count - 1.0) / count).sqrt();
    format!("{mean:.3e} | {:+6.2}% ± {:4.2}", 100.0 * (mean / base - 1.0), 100.0 * error / base)
}

fn print_table(
    args: &Args,
    steps: u32,
    train: impl Fn(Group, StepOptions) -> Result<f64>,
) -> Result<()> {
    let wanted =
        |name| name == "f32" || args.mode.is_empty() || args.mode.iter().any(|mode| mode == name);
    let modes: Vec<_> = modes().into_iter().filter(|&(name, _)| wanted(name)).collect();
    let runs = (modes.len() * BETA2.len()) as u64 * u64::from(args.seeds);
    let progress = common::progress("runs", runs);
    let header = BETA2.map(|beta2| format!("β2 {beta2:<5} | {:<14}", "against f32"));
    println!("| {:<20} | {} |", "mode", header.join(" | "));
    println!("| --- |{}", " ---: | ---: |".repeat(BETA2.len()));
    let mut baselines = BETA2.map(|_| None);
    for (name, precision) in modes {
        let mut cells = Vec::new();
        for (beta2, baseline) in BETA2.into_iter().zip(&mut baselines) {
            let mut losses = Vec::new();
            for seed in 0..args.seeds {
                let (group, options) = settings(precision, beta2, steps, seed);
                losses.push(train(group, options)?);
                progress.inc(1);
            }
            cells.push(summary(&losses, baseline.get_or_insert_with(|| losses.clone())));
        }
        progress.suspend(|| println!("| {name:<20} | {} |", cells.join(" | ")));
    }
    progress.finish_and_clear();
    Ok(())
}

fn main() -> Result<()> {
    let args = Args::parse();
    let picture = Picture::open(args.picture.as_deref())?;
    let text = Text::open(args.text.as_deref())?;
    println!("Mean final loss of {} seeds, ± its standard error against f32", args.seeds);
    if args.model != Some(Model::Language) {
        let (gpu, steps) = (Gpu::open()?, args.picture_steps);
        let device = gpu.device().adapter_info().name;
        println!("\nPicture network, {steps} steps on {device}: mean squared error\n");
        print_table(&args, steps, |group, options| {
            train_network(&gpu, &picture, group, options, steps)
        })?;
    }
    if args.model != Some(Model::Picture) {
        let (guess, steps) = ((text.vocabulary as f64).ln(), args.language_steps);
        println!("\nLanguage model, {steps} steps on the CPU: nats a byte, from {guess:.2}\n");
        print_table(&args, steps, |group, options| language::train(&text, group, options, steps))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEPS: u32 = 60;

    /// A short run in f32 must get below `learned`, and one in each 16-bit format stay close to it.
    fn check(learned: f64, train: impl Fn(Group, StepOptions) -> Result<f64>) -> Result<()> {
        let loss = |precision| {
            let (group, options) = settings(precision, BETA2[0], STEPS, 0);
            train(group, options)
        };
        let [(_, wide), .., compact, _, half, _] = modes();
        let baseline = loss(wide)?;
        assert!(baseline < learned, "f32: {baseline}");
        for (name, precision) in [compact, half] {
            let loss = loss(precision)?;
            assert!((loss / baseline - 1.0).abs() < 0.02, "{name}: {loss} against {baseline}");
        }
        Ok(())
    }

    #[test]
    fn the_network_learns_in_narrow_formats() -> Result<()> {
        let (gpu, picture) = (Gpu::open()?, Picture::landscape(32));
        // The best flat colour has a loss of about 0.026.
        check(0.02, |group, options| train_network(&gpu, &picture, group, options, STEPS))
    }

    #[test]
    fn the_language_model_learns_in_narrow_formats() -> Result<()> {
        let mut text = Text::open(None)?;
        text.tokens.truncate(20_000);
        check(2.9, |group, options| language::train(&text, group, options, STEPS))
    }

    #[test]
    fn the_error_is_that_of_the_pairs() {
        assert_eq!(summary(&[102.0, 304.0], &[100.0, 300.0]), "2.030e2 |  +1.50% ± 0.50");
    }
}
