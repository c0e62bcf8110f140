//! The numbers that one tensor's step computes with. Twin: `shaders/prepare.wgsl`.

use crate::model::group::Group;
use crate::model::options::StepOptions;
use crate::rules::declaration::{MAX_RUNNING, MAX_SCALARS, Step, Tick};
use crate::rules::table::Rule;
use crate::step::statistics::Counters;
use crate::step::status::Decision;

/// State that decays towards zero would linger as a subnormal, which many CPUs handle slowly.
/// Flushing it once in this many steps keeps that work out of most of them.
const FLUSH_INTERVAL: u32 = 64;

#[derive(Clone, Copy)]
pub(super) struct Numbers<'a> {
    pub step: Step<f32>,
    pub grad_prescale: f32,
    pub grad_scale: f32,
    pub grad_limit: f32,
    pub average_share: f32,
    pub flushes: bool,
    pub noise_key: u32,
    pub average_key: u32,
    /// With a vector's worth of the first ones again, so that any vector's are one slice.
    pub column_rates: &'a [f32],
}

/// The rule's scalars for the step that follows `counters`, and its running scalars after that step.
pub(super) fn prepare(
    rule: &Rule,
    decision: &Decision,
    lr_scale: f32,
    counters: Counters,
) -> ([f32; MAX_SCALARS], [f32; MAX_RUNNING]) {
    let (spec, mut running) = (rule.spec(), counters.running.map(f64::from));
    let tick = Tick {
        count: counters.step.saturating_add(1).into(),
        lr: spec.lr * decision.lr_factor * f64::from(lr_scale),
    };
    let scalars = (rule.declaration().prepare)(spec.options, tick, &mut running);
    (scalars.map(|scalar| scalar as f32), running.map(|value| value as f32))
}

impl Numbers<'_> {
    /// Without noise keys and column rates, which tensors do not share.
    pub fn new(
        group: &Group,
        options: &StepOptions,
        decision: &Decision,
        lr_scale: f32,
        counters: Counters,
    ) -> Self {
        let (spec, keeps) = (group.rule.spec(), group.rule.arrays().map(|array| array.is_some()));
        let (scalars, _) = prepare(&group.rule, decision, lr_scale, counters);
        Self {
            step: Step { options: spec.options.map(|option| option as f32), scalars, keeps },
            grad_prescale: decision.grad_prescale as f32,
            grad_scale: if spec.maximize { -decision.grad_scale } else { decision.grad_scale }
                as f32,
            grad_limit: options.grad_limit() as f32,
            average_share: options.average_share() as f32,
            flushes: keeps.contains(&true) && counters.step % FLUSH_INTERVAL == FLUSH_INTERVAL - 1,
            noise_key: 0,
            average_key: 0,
            column_rates: &[],
        }
    }
}
