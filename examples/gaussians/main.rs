//! Fits 2D Gaussians to a picture. Each step updates only the rows that a kernel found visible,
//! every column has its own rate, and rows are split and pruned on the GPU as training goes.
//!
//! ```sh
//! cargo run --release --example gaussians -- [PICTURE.png]
//! ```

#[path = "../common/mod.rs"]
mod common;
mod model;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use fusestep::Gpu;

use common::picture::{Picture, save_row};
use model::Model;

/// Fits 2D Gaussians to a picture, splitting and pruning them as it goes.
#[derive(Parser)]
struct Args {
    /// A PNG, which is shrunk to 128 pixels a side. Without it, a generated landscape.
    picture: Option<PathBuf>,
    /// Rounds of 320 steps. The rows change between rounds, until the last quarter.
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The folder for gaussians.png.
    #[arg(long, default_value = "target/pictures")]
    out: PathBuf,
}

const STEPS_PER_ROUND: u32 = 320;

fn main() -> Result<()> {
    let Args { picture, rounds, out } = Args::parse();
    let (picture, rounds) = (Picture::open(picture.as_deref())?, u32::from(rounds));
    std::fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
    let gpu = Gpu::open()?;
    println!("{rounds} rounds of {STEPS_PER_ROUND} steps on {}", gpu.device().adapter_info().name);

    let mut model = Model::new(&gpu, &picture, rounds * STEPS_PER_ROUND)?;
    let mut shown = Vec::new();
    for round in 1..=rounds {
        let resizes = round > 1 && round <= rounds * 3 / 4;
        let pruned = if resizes { model.split_and_prune()? } else { 0 };
        let drawing = model.train(STEPS_PER_ROUND)?;
        let (rows, loss) = (model.rows, drawing.loss(&picture));
        println!("round {round:>2}  {rows:>3} Gaussians  {pruned:>2} pruned  loss {loss:.2e}");
        if [1, rounds / 3, rounds].contains(&round) {
            shown.push(drawing);
        }
    }

    let path = out.join("gaussians.png");
    shown.insert(0, picture);
    save_row(&shown, &path)?;
    println!("wrote {} (the picture, then the fit as it grew)", path.display());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splitting_and_pruning_improve_the_fit() -> Result<()> {
        let picture = Picture::landscape(40);
        let mut model = Model::new(&Gpu::open()?, &picture, 200)?;
        // A Gaussian far outside the picture must go.
        let mut weights = model.optimizer.read_weights(model.tensor)?;
        weights[0] = -1000.0;
        model.optimizer.write_weights(model.tensor, &weights)?;

        let (first_rows, coarse) = (model.rows, model.train(80)?.loss(&picture));
        assert!(model.split_and_prune()? > 0);
        assert!(model.rows > first_rows);

        let fine = model.train(120)?.loss(&picture);
        assert!(fine < coarse / 2.0 && fine < 2e-3, "from {coarse} to {fine}");
        assert_eq!(model.optimizer.report()?.invalid_rows, 0);
        Ok(())
    }

    #[test]
    fn rows_outside_the_square_stand_still() -> Result<()> {
        let picture = Picture::landscape(96);
        let mut model = Model::new(&Gpu::open()?, &picture, 100)?;
        // By now every row has momentum, and would move if it were not masked.
        model.train(18)?;
        let before = model.optimizer.read_weights(model.tensor)?;
        model.train(1)?;
        let after = model.optimizer.read_weights(model.tensor)?;
        let moved = before.chunks(8).zip(after.chunks(8)).filter(|(old, new)| old != new).count();
        assert!(moved > 0 && moved < model.rows as usize / 2, "{moved} rows moved");
        Ok(())
    }
}
