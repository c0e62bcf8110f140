//! One thing to time: a mode, on a workload, with a kernel shape.

use std::fmt;

use fusestep::verify::Check;
use fusestep::{Adam, AdamW, Rule, StepOptions, Tensor};
use fusestep::{CpuOptimizer, Description, Format, Group, KernelShape, LossScale, Precision};

use super::workload::Workload;

/// A rule, its formats and the step's options.
#[derive(Clone, Copy, PartialEq)]
pub struct Mode {
    pub group: Group,
    pub options: StepOptions,
}

impl Mode {
    /// Asks the library whether it takes this mode, with a mask on rows of `masked_row_len`.
    pub fn check(&self, masked_row_len: Option<u64>) -> fusestep::Result<()> {
        let mut description = Description::new(self.group);
        description.options = self.options;
        let no_rows = [0, masked_row_len.unwrap_or(1) as usize];
        let id = description.add_tensor(Tensor::new("0", no_rows));
        CpuOptimizer::new(description)?.write_mask(id, masked_row_len.map(|_| &[][..]))
    }

    /// The loss scale, unless f16 gradients would overflow at it and so skip every step.
    pub fn safe_loss_scale(&self) -> Option<f64> {
        let Some(LossScale::Fixed(scale)) = self.options.loss_scale else { return None };
        Some(if self.group.precision.grads == Format::F16 { scale.min(32768.0) } else { scale })
    }
}

#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub mode: Mode,
    pub workload: &'a Workload,
    pub shape: Option<KernelShape>,
}

impl Case<'_> {
    pub fn rule(&self) -> &'static str {
        self.mode.group.rule.name()
    }

    /// The formats and the features that are on.
    pub fn features(&self) -> String {
        let Mode { group: Group { rule, precision }, options } = self.mode;
        let has_row_moments = matches!(
            rule,
            Rule::Adam(Adam { row_moments: true, .. })
                | Rule::AdamW(AdamW { row_moments: true, .. })
        );
        let is_plain = precision == Precision::default();
        let parts = [
            Some(if is_plain { "f32".into() } else { precision.to_string() }),
            has_row_moments.then(|| "row moments".into()),
            options.max_grad_norm.map(|_| "clip".into()),
            options.loss_scale.map(|_| "scale".into()),
            options.ema_decay.map(|_| "ema".into()),
            options.statistics.then(|| "statistics".into()),
            self.workload.active_rows.map(|share| format!("{}% rows", (share * 100.0) as f32)),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }

    pub fn description(&self) -> Description {
        let mut description = Description::new(self.mode.group);
        description.options = self.mode.options;
        for tensor in self.workload.tensors() {
            description.add_tensor(tensor);
        }
        description
    }

    /// The operations in a step's matrix products, if the rule has such.
    pub fn product_operations(&self) -> Option<u64> {
        let rule = self.mode.group.rule;
        let of = |tensor: Tensor| {
            rule.product_operations(tensor.rows() as usize, tensor.row_len() as usize)
        };
        rule.needs_matrices().then(|| self.workload.tensors().map(of).fold(0, u64::saturating_add))
    }

    /// A short run of the same kernels, at a rate that makes a wrong update stand out.
    pub fn check(&self) -> Check {
        let Mode { group, options } = self.mode;
        let loss_scale = self.mode.safe_loss_scale().map(LossScale::Fixed);
        Check {
            options: StepOptions { loss_scale, ..options },
            rows: self.workload.active_rows.is_some(),
            ..Check::new(Group { rule: group.rule.with_lr(0.01), ..group })
        }
    }
}

impl fmt::Display for Case<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {} on {}", self.rule(), self.features(), self.workload.name.escape_debug())
    }
}

/// The shape as `--shape` takes it.
pub fn shape_name(KernelShape { threads, rounds }: KernelShape) -> String {
    format!("{threads}x{rounds}")
}
