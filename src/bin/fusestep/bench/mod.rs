//! `fusestep bench`: checks a result, then times steps beside their ceiling.

mod arguments;
mod case;
mod ceiling;
mod chart;
mod check;
mod data;
mod measure;
mod model_file;
mod models;
mod rank_one;
mod record;
mod submit;
mod table;
mod timing;
mod tune;
mod workload;

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use fusestep::KernelShape;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::device::{self, Choice, Device};
pub use arguments::Arguments;
use measure::Bench;
use table::Table;

pub fn run(arguments: &Arguments, choice: &Choice, out: &mut impl Write) -> Result<()> {
    let workloads = arguments.workloads()?;
    if arguments.list {
        for workload in &workloads {
            writeln!(out, "{}", serde_json::to_string(&workload.listing())?)?;
        }
        return Ok(());
    }
    arguments.chart.as_deref().map(chart::check_path).transpose()?;
    let device = choice.open_for_speed()?;
    let cases = arguments.cases(&workloads, &shapes(arguments, &device)?)?;
    if matches!((choice, &device), (Choice::Auto, Device::Cpu)) {
        device::explain_missing_hardware()?;
    }
    if cfg!(debug_assertions) {
        writeln!(io::stderr(), "This is a debug build. For real figures, build with --release.")?;
    }

    let style = ProgressStyle::with_template("{bar:24} {pos}/{len} {elapsed} {wide_msg}")?;
    let progress = ProgressBar::new(cases.len() as u64)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    let mut bench = Bench::new(&device, arguments.seconds());
    let mut table = Table::new(&cases, arguments.json);
    let mut records = Vec::new();
    for case in &cases {
        progress.set_message(case.to_string());
        let record = bench.measure(case).with_context(|| case.to_string())?;
        if !arguments.all {
            progress.suspend(|| table.write(&record, out))?;
        }
        records.push(record);
        progress.inc(1);
    }
    drop(progress);

    if let Some(path) = &arguments.chart {
        std::fs::write(path, chart::draw(&records)?)
            .with_context(|| format!("cannot write the chart {path:?}"))?;
    }
    if arguments.all {
        records.sort_by(|a, b| a.ceiling_share.total_cmp(&b.ceiling_share));
        records.iter().try_for_each(|record| table.write(record, out))?;
    }
    table.finish(&records, out)?;
    if let (true, Device::Gpu(gpu)) = (arguments.tune, &device) {
        let advice = tune::advise(gpu, &records, arguments.seconds())?;
        match arguments.json {
            true => writeln!(io::stderr(), "{advice}")?,
            false => writeln!(out, "\n{advice}")?,
        }
    }
    Ok(())
}

/// The kernel shapes to time. The CPU path has none.
fn shapes(arguments: &Arguments, device: &Device) -> Result<Vec<Option<KernelShape>>> {
    let Device::Gpu(gpu) = device else {
        ensure!(
            !arguments.tune && arguments.shape.is_none(),
            "the CPU path has no kernel shape; choose `--device gpu` or `--device software`"
        );
        return Ok(vec![None]);
    };
    Ok(match arguments.tune {
        true => tune::shapes(gpu).into_iter().map(Some).collect(),
        false => vec![Some(arguments.shape.unwrap_or(gpu.shape()))],
    })
}
