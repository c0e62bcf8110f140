//! A fixed set of runs that shows whether a device gets every rule, feature and format right.
//!
//! ```no_run
//! use fusestep::{Gpu, GpuOptimizer, verify};
//!
//! let gpu = Gpu::open()?;
//! for check in verify::checks() {
//!     let comparison = check.run(GpuOptimizer::new(&gpu, check.description())?)?;
//!     assert!(comparison.passed(), "{}: {comparison}", check.name());
//! }
//! # Ok::<(), fusestep::Error>(())
//! ```

use crate::compare::{compare_with_twin, f32_tolerance};
use crate::optimizer::block_on;
use crate::{
    Backend, Comparison, CpuOptimizer, Decay, Description, Difference, DynamicScale, Format, Group,
    LossScale, Optimizer, Precision, Reference, Report, Result, Rule, Schedule, StateFormat,
    StepOptions, Tensor, compare_async,
};

/// Large, so that a wrong update stands out from the weights' own rounding.
const LR: f64 = 0.01;
const STEPS: u32 = 20;

/// One run: a group, step options, and seeded random data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Check {
    /// The rule and formats under test.
    pub group: Group,
    /// The step options under test.
    pub options: StepOptions,
    /// Whether a tensor gets a new mask and new column rates in every step.
    pub rows: bool,
    /// How many steps to run.
    pub steps: u32,
}

/// Every step option at once, with an overflow and a growth of the scale within [`STEPS`].
fn everything() -> StepOptions {
    StepOptions {
        max_grad_norm: Some(15.0),
        max_grad_value: Some(0.25),
        loss_scale: Some(LossScale::Dynamic(DynamicScale {
            init_scale: 256.0,
            growth_interval: 6,
            ..DynamicScale::default()
        })),
        grad_scale: 0.5,
        zero_grads: true,
        schedule: Schedule { warmup_steps: 4, decay: Decay::Cosine { steps: 12, end_factor: 0.5 } },
        ema_decay: Some(0.9),
        seed: 7,
        ..StepOptions::default()
    }
}

/// Each rule in each of its [variants](Rule::variants), with every feature, and in every format
/// that it supports.
pub fn checks() -> Vec<Check> {
    let plain = |rule: Rule| Check::new(Group::new(rule.with_lr(LR)));
    let full = |check: Check| Check { options: everything(), rows: true, ..check };
    let mut checks: Vec<_> = Rule::variants().into_iter().map(plain).collect();
    let f16_master = Precision {
        params: Format::F16,
        grads: Format::F16,
        master_weights: true,
        ..Precision::default()
    };
    let f16_int8 =
        Precision { params: Format::F16, state: StateFormat::Int8, ..Precision::default() };
    for name in Rule::all().iter().map(Rule::name) {
        // The first variant with state, since state formats mean nothing without.
        let has_state = |rule: &Rule| rule.name() == name && rule.state_names() != [None; 3];
        let Some(rule) = Rule::variants().into_iter().find(has_state).or(Rule::named(name)) else {
            continue;
        };
        let stored = |precision: Precision| {
            rule.supports(precision.state)
                .then(|| Check::new(plain(rule).group.precision(precision)))
        };
        checks.push(full(plain(rule)));
        checks.extend([Precision::BF16, Precision::COMPACT].into_iter().filter_map(stored));
        checks.extend([f16_master, f16_int8].into_iter().filter_map(stored).map(full));
    }
    checks
}

impl Check {
    /// 20 steps of `group`, with no step options.
    pub fn new(group: Group) -> Self {
        Self { group, options: StepOptions::default(), rows: false, steps: STEPS }
    }

    /// The rule, the options that differ from its defaults, the formats and the features.
    pub fn name(&self) -> String {
        let rule = self.group.rule;
        let fields = |rule: Option<Rule>| match serde_json::to_value(rule) {
            Ok(serde_json::Value::Object(fields)) => fields,
            _ => serde_json::Map::new(),
        };
        let defaults = fields(Rule::named(rule.name()).map(|default| default.with_lr(rule.lr())));
        let changed: Vec<_> = fields(Some(rule))
            .into_iter()
            .filter(|(key, value)| defaults.get(key) != Some(value))
            .map(|(key, _)| key)
            .collect();
        let mut name = rule.name().to_owned();
        if !changed.is_empty() {
            name += &format!("({})", changed.join(", "));
        }
        if self.group.precision != Precision::default() {
            name += &format!(" {}", self.group.precision);
        }
        if self.options != StepOptions::default() {
            name += " +training";
        }
        if self.rows {
            name += " +rows";
        }
        name
    }

    /// What to make the optimizer under test from.
    pub fn description(&self) -> Description {
        let mut description = Description::new(self.group);
        description.options = self.options;
        let row_len = if self.group.precision.state == StateFormat::Int8 { 32 } else { 10 };
        for (name, shape) in [
            ("rows", &[4096 / row_len + 1, row_len][..]),
            ("empty", &[0]),
            ("long", &[4099]),
            ("short", &[131]),
        ] {
            description.add_tensor(Tensor::new(name, shape));
        }
        description
    }

    /// Runs a new optimizer beside the reference, and compares them. In narrow formats, whose
    /// noise would hide a small error, it is also held to the CPU path.
    pub fn run<B: Backend>(&self, optimizer: Optimizer<B>) -> Result<Comparison> {
        block_on(self.run_async(optimizer))
    }

    /// [`run`](Self::run) without blocking.
    pub async fn run_async<B: Backend>(&self, mut optimizer: Optimizer<B>) -> Result<Comparison> {
        let mut reference = Reference::new(self.description())?;
        let scales =
            self.drive(&mut reference, |reference, _| Ok(reference.report()?.loss_scale))?;
        self.drive(&mut optimizer, |_, step| Ok(scales[step]))?;
        let mut differences = compare_async(&optimizer, &reference).await?.differences;
        differences
            .extend(self.compare_reports(optimizer.report_async().await?, reference.report()?));
        if self.group.precision != Precision::default() {
            let mut twin = CpuOptimizer::new(self.description())?;
            self.drive(&mut twin, |_, step| Ok(scales[step]))?;
            differences.extend(compare_with_twin(&optimizer, &twin, &reference).await?);
        }
        Ok(Comparison::new(differences))
    }

    /// The numbers that differ. Clipping, and rules that divide by the gradient's size, would hide
    /// a wrong loss scale from the weights.
    fn compare_reports(&self, got: Report, expected: Report) -> impl Iterator<Item = Difference> {
        let rounded = f32_tolerance(self.steps);
        let numbers = |report: Report| {
            [
                ("applied_steps", report.applied_steps.into(), 0.0),
                ("total_non_finite", report.total_non_finite.into(), 0.0),
                ("loss_scale", report.loss_scale.into(), 0.0),
                ("grad_norm", report.grad_norm.unwrap_or(0.0), rounded),
            ]
        };
        let pairs = numbers(got).into_iter().zip(numbers(expected));
        pairs
            .map(|((name, got, tolerance), (_, expected, _))| {
                Difference::of("report", name, got, expected, tolerance)
            })
            .filter(|difference| difference.severity() > 1.0)
    }

    /// Feeds the same seeded data to any optimizer. `loss_scale` gives the scale for each step,
    /// and those are returned.
    fn drive<B: Backend>(
        &self,
        optimizer: &mut Optimizer<B>,
        loss_scale: impl Fn(&Optimizer<B>, usize) -> Result<f32>,
    ) -> Result<Vec<f32>> {
        let mut random = fastrand::Rng::with_seed(1);
        // From whole numbers, which come out the same on every platform.
        let mut uniform = |len: u64, scale: f32| -> Vec<f32> {
            (0..len)
                .map(|_| random.i32(-(1 << 23)..1 << 23) as f32 / (1 << 23) as f32 * scale)
                .collect()
        };
        let description = optimizer.description().clone();
        // The noise of narrow weights grows with their size, and must not drown the updates.
        let size = if self.group.precision.params == Format::F32 { 1.0 } else { 1.0 / 16.0 };
        for (id, tensor) in description.tensors() {
            optimizer.write_weights(id, &uniform(tensor.elements(), size))?;
        }
        let mut scales = Vec::new();
        for step in 0..self.steps as usize {
            scales.push(loss_scale(optimizer, step)?);
            for (id, tensor) in description.tensors() {
                let mut grads = uniform(tensor.elements(), scales[step]);
                if let Some(last) = grads.last_mut().filter(|_| step == 2) {
                    *last = f32::NAN;
                }
                optimizer.write_grads(id, &grads)?;
                if self.rows && tensor.shape.len() > 1 {
                    let visible: Vec<u32> = uniform(tensor.rows(), 1.0)
                        .iter()
                        .map(|&draw| (draw > 0.0).into())
                        .collect();
                    let rates: Vec<f32> =
                        uniform(tensor.row_len(), 0.5).iter().map(|draw| 1.0 + draw).collect();
                    optimizer.write_mask(id, Some(&visible))?;
                    optimizer.set_column_rates(id, Some(&rates))?;
                }
            }
            optimizer.step()?;
        }
        Ok(scales)
    }
}
