//! The checks that `fusestep verify` runs. Together they use every shader file, with every switch
//! on and off, and every way to bind a tensor.

use super::check::{Check, Gradients, Tensors};
use super::placement::Placement;
use crate::formats::format::{Format, StateFormat};
use crate::gpu::shape::KernelShape;
use crate::model::group::Group;
use crate::model::options::{DynamicScale, LossScale, StepOptions};
use crate::model::precision::{Precision, Rounding};
use crate::model::schedule::{Decay, Schedule};
use crate::model::segments::{Restarts, Segment};
use crate::rules::adafactor::Adafactor;
use crate::rules::adam::AdamW;
use crate::rules::lion::Lion;
use crate::rules::momentum::Momentum;
use crate::rules::muon::Muon;
use crate::rules::table::Rule;

/// The least rate. It is large, so that a wrong update stands out from the weights' own rounding.
const LR: f64 = 0.01;
/// Small enough that the tensors of a check need several banks, and several windows.
const SMALL_BINDING: u64 = 16 << 10;

const F32: Precision = Precision {
    params: Format::F32,
    grads: Format::F32,
    state: StateFormat::F32,
    ..Precision::BF16
};
const F16_MASTER: Precision =
    Precision { params: Format::F16, grads: Format::F16, master_weights: true, ..F32 };
const F16_INT8: Precision = Precision { params: Format::F16, state: StateFormat::Int8, ..F32 };

/// Every step option at once, with an overflow and a growth of the scale within a check's steps.
fn everything() -> StepOptions {
    StepOptions {
        max_grad_norm: Some(15.0),
        max_grad_value: Some(0.125),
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

fn clipping() -> StepOptions {
    StepOptions { max_grad_norm: Some(15.0), ..StepOptions::default() }
}

fn plain(rule: impl Into<Rule>, precision: Precision) -> Check {
    let rule: Rule = rule.into();
    Check::new(Group::new(rule.with_lr(rule.lr().max(LR))).precision(precision))
}

fn full(check: Check) -> Check {
    Check { options: everything(), rows: !check.group.rule.needs_matrices(), ..check }
}

fn adamw(precision: Precision) -> Check {
    plain(AdamW::default(), precision)
}

/// Each rule in each of its [variants](Rule::variants), with every feature, and in the narrowest
/// formats that it supports. Then extreme gradients, and every way in which tensors reach a kernel.
pub fn checks() -> Vec<Check> {
    [rules(), norms(), schedules(), bindings(), changes(), shapes()].concat()
}

fn rules() -> Vec<Check> {
    let mut checks: Vec<_> = Rule::variants().into_iter().map(|rule| plain(rule, F32)).collect();
    for name in Rule::all().iter().map(Rule::name) {
        // The first variant with state, since state formats mean nothing without.
        let has_state = |rule: &Rule| rule.name() == name && !rule.state_names().is_empty();
        let Some(rule) = Rule::variants().into_iter().find(has_state).or(Rule::named(name)) else {
            continue;
        };
        let stored =
            |precision: Precision| rule.supports(precision.state).then(|| plain(rule, precision));
        checks.push(full(plain(rule, F32)));
        checks.push(Check { gradients: Gradients::Huge, ..plain(rule, F32) });
        // Rules share the code for formats, so only a few need to run in them all.
        let in_all = ["sgd", "adamw", "lion", "schedule_free_adamw"].contains(&name);
        let narrow = [Precision::COMPACT, Precision::BF16].into_iter().filter_map(stored);
        checks.extend(narrow.take(if in_all { 2 } else { 1 }));
        let halves = [F16_MASTER, F16_INT8].into_iter().filter(|_| in_all);
        checks.extend(halves.filter_map(stored).map(full));
    }
    checks.push(Check { gradients: Gradients::Huge, ..adamw(Precision::COMPACT) });
    checks.push(adamw(Precision { rounding: Rounding::Nearest, ..Precision::BF16 }));
    checks
}

/// These use Momentum, whose steps show a wrong norm. Adam would divide it out again.
fn norms() -> Vec<Check> {
    let clipped = |grads| Check {
        options: clipping(),
        ..plain(Momentum::default(), Precision { grads, ..F32 })
    };
    let grown = StepOptions { loss_scale: Some(LossScale::Fixed(1e24)), ..clipping() };
    let scheduled =
        |decay| StepOptions { schedule: Schedule { warmup_steps: 2, decay }, ..clipping() };
    let brisk = Check::new(Group::new(Momentum { lr: 0.5, beta: 0.5, ..Momentum::default() }));
    vec![
        Check { gradients: Gradients::Mixed, ..clipped(Format::F32) },
        Check { gradients: Gradients::Mixed, ..clipped(Format::Bf16) },
        Check { options: grown, ..clipped(Format::F32) },
        Check {
            options: scheduled(Decay::Linear { steps: 12, end_factor: 0.5 }),
            ..clipped(Format::F32)
        },
        Check { options: scheduled(Decay::Exponential { gamma: 0.9 }), ..clipped(Format::F32) },
        Check { tensors: Tensors::Thousand, steps: 4, options: clipping(), ..brisk },
    ]
}

/// Every curve, and both ways to find a step's cycle. Each schedule ends within its check.
fn schedules() -> Vec<Check> {
    let curves = [
        Segment::Linear { steps: 2, from: 0.0, to: 1.0 },
        Segment::Constant { steps: 2, factor: 0.9 },
        Segment::Cosine { steps: 3, from: 1.0, to: 0.5 },
        Segment::Sqrt { steps: 3, from: 0.4, to: 1.5 },
        Segment::Polynomial { steps: 3, from: 1.0, to: 0.5, power: 2.5 },
        Segment::Exponential { steps: 2, from: 1.0, gamma: 0.7 },
        Segment::InverseSqrt { steps: 3, from: 1.2, timescale: 2 },
    ];
    let restarts = Restarts { first_segment: 1, cycles: 3, stretch: 1, gamma: 0.9 };
    let schedules = [
        Schedule::from_segments(&curves),
        Schedule::with_restarts(&curves[..3], restarts),
        Schedule::with_restarts(&curves[..3], Restarts { cycles: 2, stretch: 2, ..restarts }),
    ];
    let check = |schedule| Check {
        options: StepOptions { schedule, ..StepOptions::default() },
        ..plain(Momentum::default(), F32)
    };
    schedules.map(|schedule| check(schedule.expect("these segments are valid"))).into()
}

fn bindings() -> Vec<Check> {
    use Placement::{Apart, OneBuffer, OneBufferUnaligned, Separate, SeparateGrads, Unaligned};
    let placed = |placement, check| Check { placement, ..check };
    let cramped = |check| Check { binding_bytes: Some(SMALL_BINDING), ..check };
    let dozens = |check| Check { tensors: Tensors::Dozens, options: clipping(), ..check };
    let (mut checks, by_row) = (Vec::new(), AdamW { row_moments: true, ..AdamW::default() });
    for precision in [F32, Precision::COMPACT] {
        let check = full(adamw(precision));
        checks.extend([Unaligned, OneBuffer, OneBufferUnaligned].map(|how| placed(how, check)));
        checks.extend([cramped(check), cramped(Check { resizes: true, ..check })]);
    }
    checks.extend([
        cramped(Check { resizes: true, ..full(adamw(F16_MASTER)) }),
        cramped(placed(Apart, full(adamw(F32)))),
        placed(OneBuffer, adamw(Precision { grads: Format::Bf16, ..F32 })),
        placed(Separate, dozens(adamw(F32))),
        placed(SeparateGrads, dozens(adamw(Precision::BF16))),
        cramped(placed(Unaligned, full(plain(Adafactor::default(), F16_MASTER)))),
        cramped(Check { resizes: true, ..full(plain(by_row, Precision::BF16)) }),
        Check { steps: 4, ..cramped(placed(Separate, dozens(plain(Muon::default(), F32)))) },
    ]);
    checks
}

fn changes() -> Vec<Check> {
    let watched = |check: Check| Check {
        options: StepOptions { statistics: true, ..check.options },
        ..check
    };
    let changed = |check| Check { changes: true, ..watched(check) };
    vec![
        watched(full(adamw(F32))),
        Check { binding_bytes: Some(SMALL_BINDING), ..changed(full(adamw(Precision::COMPACT))) },
        changed(plain(Lion::default(), Precision { state: StateFormat::Int8, ..F32 })),
    ]
}

fn shapes() -> Vec<Check> {
    let mut checks = Vec::new();
    for shape in [KernelShape::HARDWARE, KernelShape::SOFTWARE] {
        let forms = [
            Check { options: clipping(), ..adamw(Precision::BF16) },
            adamw(Precision::COMPACT),
            full(adamw(F32)),
            full(adamw(F16_INT8)),
        ];
        checks.extend(forms.map(|check| Check { shape: Some(shape), ..check }));
    }
    checks.push(Check {
        shape: Some(KernelShape { threads: 8, rounds: 1 }),
        tensors: Tensors::Large,
        steps: 1,
        ..plain(Momentum { beta: 0.5, ..Momentum::default() }, F32)
    });
    checks
}
