//! The options of `bench`, and the cases that they ask for.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use fusestep::{Adam, AdamW, Momentum, Sgd, limits};
use fusestep::{Format, Group, KernelShape, LossScale, Precision, Rule, StateFormat, StepOptions};

use super::case::{Case, Mode};
use super::model_file;
use super::workload::Workload;
use crate::rule_parser;

const ONE_LARGE: &str = "1x16777216";
const SWEEP: [&str; 6] = ["1x1000", "1x10000", "1x100000", "1x1000000", ONE_LARGE, "1x100000000"];

#[derive(clap::Args)]
pub struct Arguments {
    /// Rules, separated by commas [default: sgd,momentum,adamw]
    #[arg(long, value_delimiter = ',', value_parser = rule_parser())]
    rule: Vec<Rule>,
    /// COUNTxELEMENTS, COUNTxROWSxCOLUMNS, gpt2, resnet18 or minilm. Commas mix them into one
    /// workload; repeat the option for several workloads
    #[arg(long, value_name = "LIST")]
    tensors: Vec<Workload>,
    /// The shapes of the float tensors in a safetensors file, a sharded model's index, or the
    /// folder that holds one
    #[arg(long, value_name = "FILE")]
    model: Vec<PathBuf>,
    /// Leave out workloads with more parameters than this
    #[arg(long, value_name = "N")]
    max_params: Option<u64>,
    /// The time to spend on the steps of each case [default: 0.5, or 0.1 with --all]
    #[arg(long, value_parser = within(0.0..=600.0))]
    seconds: Option<f64>,
    /// Print one JSON object per case
    #[arg(long)]
    pub json: bool,
    /// Print each workload's shapes as JSON, and time nothing
    #[arg(long, conflicts_with_all = ["chart", "tune"])]
    pub list: bool,
    /// Draw throughput against size, as SVG
    #[arg(long, value_name = "FILE.svg")]
    pub chart: Option<PathBuf>,
    /// Every rule and format, with and without clipping, at many sizes; the worst shares first
    #[arg(long)]
    pub all: bool,
    /// Time several kernel shapes, and name one that beats the default by more than noise
    #[arg(long, conflicts_with_all = ["all", "chart", "shape"])]
    pub tune: bool,
    /// The kernel shape, as --tune prints it
    #[arg(long, value_name = "THREADSxROUNDS", value_parser = parse_shape)]
    pub shape: Option<KernelShape>,

    /// Clip the gradients to this global norm
    #[arg(long, value_name = "NORM", help_heading = "Training step")]
    clip: Option<f64>,
    /// Unscale the gradients by this factor, and check that they are finite
    #[arg(long, value_name = "FACTOR", help_heading = "Training step")]
    loss_scale: Option<f64>,
    /// Keep a moving average of the weights
    #[arg(long, value_name = "DECAY", help_heading = "Training step")]
    ema: Option<f64>,
    /// Keep each tensor's gradient, weight and update norms
    #[arg(long, help_heading = "Training step")]
    statistics: bool,

    /// The format of the weights [default: f32]
    #[arg(long, value_name = "FORMAT", help_heading = "Formats")]
    params: Option<Format>,
    /// The format of the gradients [default: f32]
    #[arg(long, value_name = "FORMAT", help_heading = "Formats")]
    grads: Option<Format>,
    /// The format of the state [default: f32]
    #[arg(long, value_name = "FORMAT", help_heading = "Formats")]
    state: Option<StateFormat>,
    /// Keep f32 master weights beside 16-bit ones
    #[arg(long, requires = "params", help_heading = "Formats")]
    master: bool,

    /// Give every tensor rows of this length, rounding its size up to whole rows
    #[arg(long, value_name = "N", help_heading = "Rows")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=limits::MAX_TENSOR_ELEMENTS))]
    row_len: Option<u64>,
    /// Give Adam and AdamW one second moment for each row
    #[arg(long, help_heading = "Rows")]
    row_moments: bool,
    /// Mask all but this share of the rows, chosen at random
    #[arg(long, value_name = "FRACTION", requires = "row_len", help_heading = "Rows")]
    #[arg(value_parser = within(0.0..=1.0))]
    active_rows: Option<f64>,
}

fn within(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64> + Clone {
    move |text| {
        let value = text.parse()?;
        ensure!(range.contains(&value), "it must be from {} to {}", range.start(), range.end());
        Ok(value)
    }
}

fn parse_shape(text: &str) -> Result<KernelShape> {
    let (threads, rounds) = text.split_once('x').context("expected a shape such as 256x4")?;
    Ok(KernelShape { threads: threads.parse()?, rounds: rounds.parse()? })
}

impl Arguments {
    pub fn seconds(&self) -> f64 {
        self.seconds.unwrap_or(if self.all { 0.1 } else { 0.5 })
    }

    pub fn workloads(&self) -> Result<Vec<Workload>> {
        let mut workloads = self.tensors.clone();
        for path in &self.model {
            workloads.push(model_file::read(path).with_context(|| format!("model {path:?}"))?);
        }
        let needs_matrices = self.rule.iter().any(Rule::needs_matrices);
        if workloads.is_empty() {
            let defaults: &[&str] = if needs_matrices {
                &["200x64x64", "4x256x1024"]
            } else if self.all || self.chart.is_some() {
                &SWEEP
            } else if self.tune || self.row_len.is_some() {
                &[ONE_LARGE]
            } else {
                &[ONE_LARGE, "1000x1024", "resnet18"]
            };
            workloads = defaults.iter().map(|list| list.parse()).collect::<Result<_>>()?;
        }
        if let Some(row_len) = self.row_len {
            let in_rows = |workload: Workload| workload.in_rows(row_len, self.active_rows);
            workloads = workloads.into_iter().map(in_rows).collect::<Result<_>>()?;
        }
        if needs_matrices {
            workloads = workloads.into_iter().map(Workload::matrices).collect::<Result<_>>()?;
        }
        let smallest = workloads.iter().map(Workload::params).min().unwrap_or(0);
        let max = self.max_params.unwrap_or(u64::MAX);
        ensure!(smallest <= max, "--max-params leaves no workload: the smallest has {smallest}");
        workloads.retain(|workload| workload.params() <= max);
        Ok(workloads)
    }

    fn rules(&self) -> Vec<Rule> {
        if !self.rule.is_empty() {
            self.rule.clone()
        } else if self.all {
            // A sweep ranks steps by their share of the memory ceiling, which Muon does not have.
            Rule::all().into_iter().filter(|rule| !rule.needs_matrices()).collect()
        } else if self.tune || self.row_moments {
            vec![AdamW::default().into()]
        } else {
            vec![Sgd::default().into(), Momentum::default().into(), AdamW::default().into()]
        }
    }

    fn precisions(&self) -> Vec<Precision> {
        let chosen = Precision {
            params: self.params.unwrap_or_default(),
            grads: self.grads.unwrap_or_default(),
            state: self.state.unwrap_or_default(),
            master_weights: self.master,
            ..Precision::default()
        };
        if !self.all || self.params.is_some() || self.grads.is_some() || self.state.is_some() {
            return vec![chosen];
        }
        let f16 = Precision { params: Format::F16, grads: Format::F16, ..chosen };
        vec![
            chosen,
            Precision { state: StateFormat::Int8, ..chosen },
            Precision { state: StateFormat::F32, ..Precision::BF16 },
            Precision::BF16,
            Precision::COMPACT,
            f16,
            Precision { master_weights: true, ..f16 },
        ]
    }

    /// A refusal comes now, not after the cases before it have been timed.
    fn modes(&self) -> Result<Vec<Mode>> {
        let masked_row_len = self.active_rows.and(self.row_len);
        let clips = if self.all { vec![None, self.clip.or(Some(1.0))] } else { vec![self.clip] };
        let options = |max_grad_norm| StepOptions {
            max_grad_norm,
            loss_scale: self.loss_scale.map(LossScale::Fixed),
            ema_decay: self.ema,
            statistics: self.statistics,
            ..StepOptions::default()
        };
        let mut modes = Vec::new();
        for rule in self.rules() {
            let rule = match (rule, self.row_moments) {
                (_, false) => rule,
                (Rule::Adam(adam), _) => Adam { row_moments: true, ..adam }.into(),
                (Rule::AdamW(adam), _) => AdamW { row_moments: true, ..adam }.into(),
                _ if self.all => continue,
                _ => bail!("--row-moments is for adam and adamw, not {}", rule.name()),
            };
            for precision in self.precisions() {
                let group = Group::new(rule).precision(precision);
                let bare = Mode { group, options: StepOptions::default() };
                let matters = precision.state == StateFormat::F32 || !rule.state_names().is_empty();
                // A sweep passes over state formats that are refused or make no difference.
                if !self.all || (matters && bare.check(masked_row_len).is_ok()) {
                    modes.extend(clips.iter().map(|&clip| Mode { group, options: options(clip) }));
                }
            }
        }
        ensure!(
            !modes.is_empty(),
            "none of these rules can keep its state in that format; without --all, each says why"
        );
        modes.iter().try_for_each(|mode| mode.check(masked_row_len))?;
        Ok(modes)
    }

    pub fn cases<'a>(
        &self,
        workloads: &'a [Workload],
        shapes: &[Option<KernelShape>],
    ) -> Result<Vec<Case<'a>>> {
        let mut cases = Vec::new();
        for mode in self.modes()? {
            for workload in workloads {
                cases.extend(shapes.iter().map(|&shape| Case { mode, workload, shape }));
            }
        }
        Ok(cases)
    }
}
