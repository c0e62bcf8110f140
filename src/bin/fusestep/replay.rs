//! `fusestep replay`: runs a recorded case.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fusestep::limits::MAX_CASE_BYTES;
use fusestep::replay::{Case, Outcome};
use fusestep::{
    Backend, Checkpoint, CpuOptimizer, GpuOptimizer, LoadOptions, Optimizer, Reference, Weights,
};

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
    /// Run the case on the f64 reference, in place of any device
    #[arg(long)]
    reference: bool,
    /// Start from this checkpoint's weights, state and step counts, with the case's options
    #[arg(long, value_name = "FILE")]
    load: Option<PathBuf>,
    /// Let `--load` round or drop what the case's formats cannot hold
    #[arg(long, requires = "load")]
    allow_narrowing: bool,
    /// Let `--load` start the case's schedule from its first step
    #[arg(long, requires = "load")]
    restart_schedule: bool,
    /// Save a checkpoint after the last step
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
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

fn load<B: Backend>(
    optimizer: &mut Optimizer<B>,
    path: &Path,
    &Arguments { allow_narrowing, restart_schedule, .. }: &Arguments,
) -> Result<()> {
    let checkpoint = Checkpoint::open(path)?;
    let has_weights = checkpoint.tensors().any(|(_, saved)| saved.has_weights());
    let weights = if has_weights { Weights::Owned } else { Weights::None };
    let options = LoadOptions { weights, allow_narrowing, keep_options: true, restart_schedule };
    Ok(optimizer.load_from(&checkpoint, options)?)
}

fn replay<B: Backend>(
    arguments: &Arguments,
    case: &Case,
    mut optimizer: Optimizer<B>,
) -> Result<Outcome> {
    let case_path = || arguments.case.display().to_string();
    case.write_weights(&mut optimizer).with_context(case_path)?;
    if let Some(path) = &arguments.load {
        load(&mut optimizer, path, arguments).with_context(|| path.display().to_string())?;
    }
    let outcome = case.run(&mut optimizer).with_context(case_path)?;
    if let Some(path) = &arguments.save {
        optimizer.save(path)?;
    }
    Ok(outcome)
}

pub fn run(arguments: &Arguments, choice: &Choice, out: &mut impl Write) -> Result<()> {
    let path = || arguments.case.display().to_string();
    let case = read(&arguments.case).with_context(path)?;
    if let Some(target) = arguments.save.as_ref().and_then(|path| path.canonicalize().ok()) {
        let is_the_case = arguments.case.canonicalize().is_ok_and(|case| case == target);
        ensure!(!is_the_case, "--save would overwrite the case {}; give another file", path());
    }
    let device = (!arguments.reference).then(|| choice.open_for_speed()).transpose()?;
    let info = device.as_ref().map_or_else(Info::reference, Device::info);
    let outcome = match &device {
        None => replay(arguments, &case, Reference::new(case.description())?),
        Some(Device::Cpu) => replay(arguments, &case, CpuOptimizer::new(case.description())?),
        Some(Device::Gpu(gpu)) => {
            replay(arguments, &case, GpuOptimizer::new(gpu, case.description())?)
        }
    }?;

    if arguments.json {
        let line = Line { device: info, passed: outcome.passed(), outcome: &outcome };
        writeln!(out, "{}", serde_json::to_string(&line)?)?;
    } else {
        writeln!(out, "{info}")?;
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
