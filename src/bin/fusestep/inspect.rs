//! `fusestep inspect`: checks a checkpoint and describes it.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use fusestep::{Checkpoint, Group, Progress, StepOptions};
use serde::Serialize;

#[derive(clap::Args)]
pub struct Arguments {
    /// The checkpoint, a safetensors file
    file: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Summary<'a> {
    version: u32,
    bytes: u64,
    parameters: u64,
    progress: Progress,
    options: Option<StepOptions>,
    groups: Vec<&'a Group>,
    tensors: Vec<Row<'a>>,
}

#[derive(Serialize)]
struct Row<'a> {
    name: &'a str,
    shape: &'a [usize],
    group: usize,
    step: u32,
    frozen: bool,
    arrays: Vec<&'static str>,
}

fn summarise<'a>(checkpoint: &'a Checkpoint) -> Summary<'a> {
    let description = checkpoint.description();
    let (ids, groups): (Vec<_>, Vec<&Group>) = description.groups().unzip();
    let row = |(tensor, saved): (&'a fusestep::Tensor, &fusestep::SavedTensor)| {
        let group = ids.partition_point(|id| *id < tensor.group);
        let weights = saved.has_weights().then_some("weights");
        let state = groups[group].rule.state_shapes(&tensor.shape).into_iter();
        let state = state.map(|(name, _)| name).filter(|_| saved.has_state);
        let others = [
            saved.has_master_weights().then_some("master"),
            saved.has_average().then_some("average"),
            saved.column_rates.is_some().then_some("column_rates"),
        ];
        Row {
            name: &tensor.name,
            shape: &tensor.shape,
            group,
            step: saved.step,
            frozen: saved.frozen,
            arrays: weights.into_iter().chain(state).chain(others.into_iter().flatten()).collect(),
        }
    };
    Summary {
        version: checkpoint.version(),
        bytes: checkpoint.size(),
        parameters: description.elements(),
        progress: checkpoint.progress(),
        options: checkpoint.options(),
        tensors: checkpoint.tensors().map(row).collect(),
        groups,
    }
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let path = &arguments.file;
    let checkpoint = Checkpoint::open(path).with_context(|| path.display().to_string())?;
    let summary = summarise(&checkpoint);
    if arguments.json {
        return Ok(writeln!(out, "{}", serde_json::to_string(&summary)?)?);
    }
    let Summary { version, bytes, parameters, progress, options, groups, tensors } = summary;
    writeln!(out, "checkpoint: version {version}, {bytes} bytes, checksum correct")?;
    writeln!(out, "parameters: {parameters} in {} tensors", tensors.len())?;
    writeln!(out, "steps: {} applied, {} skipped", progress.applied_steps, progress.skipped_steps)?;
    if progress.schedule_steps != progress.applied_steps {
        writeln!(out, "position in the schedule: {}", progress.schedule_steps)?;
    }
    if let Some(scale) = progress.loss_scale {
        writeln!(out, "loss scale: {scale}")?;
    }
    if let Some(options) = options {
        writeln!(out, "options: {}", serde_json::to_string(&options)?)?;
    }
    for (index, Group { rule, precision }) in groups.into_iter().enumerate() {
        writeln!(out, "group {index}: {precision} {}", serde_json::to_string(rule)?)?;
    }
    for Row { name, shape, group, step, frozen, arrays } in tensors {
        let (frozen, arrays) = (if frozen { ", frozen" } else { "" }, arrays.join(" "));
        writeln!(out, "{name:?} {shape:?}: group {group}, step {step}{frozen}; {arrays}")?;
    }
    Ok(())
}
