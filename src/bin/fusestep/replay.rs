//! `fusestep replay`: runs a recorded case.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fusestep::limits::MAX_CASE_BYTES;
use fusestep::replay::{Case, Outcome};
use fusestep::{Backend, CpuOptimizer, GpuOptimizer, Optimizer};

use crate::Mismatch;
use crate::device::{Choice, Device, Info};

/// Without `--json`, this many values of each tensor are shown.
const SHOWN: usize = 8;

#[derive(clap::Args)]
pub struct Arguments {
    /// The case, a JSON file
    case: PathBuf,
    /// Print one JSON object, with the final weights in `params`
    #[arg(long)]
    json: bool,
}

#[derive(serde::Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    device: Info,
    passed: bool,
    #[serde(flatten)]
    outcome: &'a Outcome,
}

fn read(path: &Path) -> Result<Case> {
    let mut bytes = Vec::new();
    // One byte past the limit is enough for `parse` to refuse the file.
    File::open(path)?.take(MAX_CASE_BYTES + 1).read_to_end(&mut bytes)?;
    Ok(Case::parse(&bytes)?)
}

fn replay<B: Backend>(case: &Case, mut optimizer: Optimizer<B>) -> Result<Outcome> {
    case.write_weights(&mut optimizer)?;
    Ok(case.run(&mut optimizer)?)
}

pub fn run(arguments: &Arguments, choice: &Choice, out: &mut impl Write) -> Result<()> {
    let path = || arguments.case.display().to_string();
    let case = read(&arguments.case).with_context(path)?;
    let device = choice.open_for_speed()?;
    let outcome = match &device {
        Device::Cpu => replay(&case, CpuOptimizer::new(case.description())?),
        Device::Gpu(gpu) => replay(&case, GpuOptimizer::new(gpu, case.description())?),
    }
    .with_context(path)?;

    if arguments.json {
        let line = Line { device: device.info(), passed: outcome.passed(), outcome: &outcome };
        writeln!(out, "{}", serde_json::to_string(&line)?)?;
    } else {
        writeln!(out, "{}", device.info())?;
        for (name, values) in &outcome.params {
            let (shown, rest) = values.split_at(values.len().min(SHOWN));
            let more =
                if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            writeln!(out, "{name:?}: {shown:?}{more}")?;
        }
        if outcome.passed() {
            writeln!(out, "{outcome}")?;
        }
    }
    ensure!(outcome.passed(), Mismatch(format!("{}: {outcome}", path())));
    Ok(())
}
