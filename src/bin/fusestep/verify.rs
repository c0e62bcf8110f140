//! `fusestep verify`: the library's fixed checks, on one device.

use std::io::Write;

use anyhow::{Result, ensure};
use fusestep::Rule;
use fusestep::verify::{Check, checks};
use serde_json::json;

use crate::device::{Choice, Device};
use crate::{Mismatch, rule_parser};

#[derive(clap::Args)]
pub struct Arguments {
    /// Only these rules, separated by commas
    #[arg(long, value_delimiter = ',', value_parser = rule_parser())]
    rule: Vec<Rule>,
    /// Print one JSON object per check
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, choice: &Choice, out: &mut impl Write) -> Result<()> {
    let device = choice.open_for_checking()?;
    let info = device.info();
    let wanted = |check: &Check| {
        let rules = &arguments.rule;
        rules.is_empty() || rules.iter().any(|rule| rule.name() == check.group.rule.name())
    };
    let applies = |check: &Check| matches!(device, Device::Gpu(_)) || !check.needs_gpu();
    let checks: Vec<_> = checks().into_iter().filter(wanted).filter(applies).collect();
    let width = checks.iter().map(|check| check.name().len()).max().unwrap_or(0);
    if !arguments.json {
        writeln!(out, "Device {info}\n")?;
    }
    let mut failed = 0;
    for check in &checks {
        let comparison = device.check(check)?;
        failed += usize::from(!comparison.passed());
        if arguments.json {
            let line = json!({
                "check": check.name(),
                "rule": check.group.rule.name(),
                "device": info.device,
                "passed": comparison.passed(),
                "worst": comparison.worst(),
            });
            writeln!(out, "{line}")?;
        } else {
            writeln!(out, "{:width$}  {comparison}", check.name())?;
        }
    }
    let total = checks.len();
    ensure!(failed == 0, Mismatch(format!("{failed} of {total} checks differ from the reference")));
    if !arguments.json {
        writeln!(out, "\nAll {total} checks passed.")?;
    }
    Ok(())
}
