//! Trains a small network to draw a picture, with SGD, Momentum and Adam in turn. The forward and
//! backward passes are this example's own WGSL; `network.rs` joins them to the optimizer.
//!
//! ```sh
//! cargo run --release --example picture -- [PICTURE.png]
//! ```

mod chart;
#[path = "../common/mod.rs"]
mod common;
mod network;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use fusestep::{Adam, Gpu, Momentum, Rule, Sgd};

use chart::Curve;
use common::picture::{Picture, save_row};
use network::Network;

const STEPS_PER_SUBMIT: u32 = 100;

/// Trains a small network to draw a picture, with SGD, Momentum and Adam.
#[derive(Parser)]
struct Args {
    /// A PNG, which is shrunk to 128 pixels a side. Without it, a generated landscape.
    picture: Option<PathBuf>,
    /// Steps for each rule.
    #[arg(long, default_value_t = 3000, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
    /// The folder for picture.png and loss.svg.
    #[arg(long, default_value = "target/pictures")]
    out: PathBuf,
}

fn rules() -> [Rule; 3] {
    [
        Sgd { lr: 0.5, ..Sgd::default() }.into(),
        Momentum { lr: 3.0, ..Momentum::default() }.into(),
        Adam { lr: 0.02, ..Adam::default() }.into(),
    ]
}

fn fit(gpu: &Gpu, picture: &Picture, rule: Rule, steps: u32) -> Result<(Picture, Curve)> {
    let mut network = Network::new(gpu, picture, rule.into(), network::options(steps, 0))?;
    let progress = common::progress(rule.name(), steps.into());
    let mut drawing = network.train(0)?;
    let mut points = vec![(0, drawing.loss(picture))];
    for done in (0..steps).step_by(STEPS_PER_SUBMIT as usize) {
        drawing = network.train(STEPS_PER_SUBMIT.min(steps - done))?;
        let (loss, report) = (drawing.loss(picture), network.optimizer.report()?);
        points.push((report.applied_steps, loss));
        progress.set_position(report.applied_steps.into());
        progress.set_message(format!("loss {loss:.2e}  lr {:.2e}", report.lr));
    }
    progress.finish_and_clear();
    Ok((drawing, Curve { label: format!("{}, lr {}", rule.name(), rule.lr()), points }))
}

fn run(Args { picture, steps, out }: Args) -> Result<Vec<Curve>> {
    let mut pictures = vec![Picture::open(picture.as_deref())?];
    std::fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
    let gpu = Gpu::open()?;
    println!("{steps} steps on {}", gpu.device().adapter_info().name);
    let mut curves = Vec::new();
    for rule in rules() {
        let (drawing, curve) = fit(&gpu, &pictures[0], rule, steps)?;
        println!("{:<16} loss {:.2e}", curve.label, drawing.loss(&pictures[0]));
        pictures.push(drawing);
        curves.push(curve);
    }
    let (row, chart) = (out.join("picture.png"), out.join("loss.svg"));
    save_row(&pictures, &row)?;
    chart::save(&curves, &chart)?;
    println!("wrote {} (the picture, then each rule's) and {}", row.display(), chart.display());
    Ok(curves)
}

fn main() -> Result<()> {
    run(Args::parse()).map(drop)
}

#[test]
fn every_rule_learns_a_png() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (png, out) = (folder.path().join("wide.png"), folder.path().join("out"));
    save_row(&[Picture::landscape(12), Picture::landscape(12)], &png)?;
    let picture = Picture::open(Some(&png))?;
    let grey = picture.with_pixels(vec![[0.4, 0.4, 0.4, 0.0]; picture.pixels.len()]);

    let curves = run(Args { picture: Some(png), steps: 150, out: out.clone() })?;
    for (curve, share_left) in curves.iter().zip([0.8, 0.6, 0.3]) {
        let (step, loss) = curve.points[2];
        assert_eq!(step, 150);
        assert!(loss < share_left * grey.loss(&picture), "{}: {loss}", curve.label);
    }
    assert_eq!(image::open(out.join("picture.png"))?.height(), 2 * picture.height);
    assert!(std::fs::read_to_string(out.join("loss.svg"))?.contains("momentum"));
    Ok(())
}
