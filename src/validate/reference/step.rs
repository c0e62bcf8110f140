//! A step as the manual describes it, one element at a time.

use super::backend::{InF64, Vectors};
use super::update::{Update, visible};
use crate::math::number::HUGE;
use crate::model::layout::{Array, PerArray};
use crate::model::options::{DynamicScale, MAX_LOSS_SCALE, MIN_LOSS_SCALE};
use crate::optimizer::run::{Record, Run};
use crate::step::status::{CHECKED, SKIPPED, Status, UNCHECKED};

/// Zero bits mark an element that has no average yet, so a true zero is kept as -0.
fn move_average(arrays: &mut PerArray<Vec<f64>>, decay: f64) {
    let PerArray([weights, .., averages, _]) = arrays;
    for (average, &weight) in
        averages.iter_mut().zip(&*weights).filter(|(_, weight)| weight.is_finite())
    {
        let moved = if average.to_bits() == 0 {
            weight
        } else {
            *average + (1.0 - decay) * (weight - *average)
        };
        *average = if moved == 0.0 { -0.0 } else { moved };
    }
}

impl InF64 {
    /// Every tensor that is not frozen has its state.
    pub(super) fn take_step(&mut self, run: &mut Run<Vectors>) {
        let Run { description, records, .. } = run;
        let (options, status) = (description.options, &mut self.status);
        let (mut squares, mut non_finite) = (0.0, 0_u32);
        for (tensor, record) in
            description.tensors.iter().zip(&*records).filter(|(_, record)| !record.settings.frozen)
        {
            for element in visible(tensor, &record.home.mask) {
                match record.home.arrays[Array::Grads][element] {
                    grad if grad.is_finite() => squares += grad * grad,
                    _ => non_finite = non_finite.saturating_add(1),
                }
            }
        }
        let unscale = options.grad_scale / f64::from(status.loss_scale);
        let norm = squares.sqrt() * unscale;
        let clip = options.max_grad_norm.map_or(1.0, |max| f64::min(1.0, max / (norm + 1e-6)));
        let lr_factor = options.lr_scale * options.schedule.factor(status.schedule_steps);
        let skips = options.measures() && non_finite > 0;

        for (tensor, Record { settings, home, .. }) in description.tensors.iter().zip(records) {
            home.norms = None;
            if !skips && !settings.frozen {
                let rule = description.group_of(tensor).rule;
                let max_weight = HUGE.min(self.given[&tensor.group].params.max().into());
                let grad_limit = options.max_grad_value.unwrap_or(HUGE);
                let grad_factor = unscale * clip;
                Update { tensor, rule, settings, lr_factor, grad_factor, grad_limit, max_weight }
                    .run(home);
            }
            if let Some(decay) = options.ema_decay.filter(|_| !skips) {
                move_average(&mut home.arrays, decay);
            }
            if options.zero_grads {
                home.arrays[Array::Grads].fill(0.0);
            }
            home.history.observe(&home.arrays);
        }

        status.earlier_non_finite = status.earlier_non_finite.saturating_add(status.non_finite);
        status.non_finite = non_finite;
        status.set_norm(norm);
        status.max_grad_norm = options.max_grad_norm.unwrap_or(0.0) as f32;
        status.statistics = options.statistics.into();
        status.lr_factor = lr_factor as f32;
        status.lr = (description.first_group().rule.lr() * lr_factor) as f32;
        if skips {
            status.outcome = SKIPPED;
            status.skipped_steps = status.skipped_steps.saturating_add(1);
        } else {
            status.outcome = if options.measures() { CHECKED } else { UNCHECKED };
            status.applied_steps = status.applied_steps.saturating_add(1);
            status.schedule_steps = status.schedule_steps.saturating_add(1);
        }
        if let Some(dynamic) = options.dynamic_scale() {
            adjust_loss_scale(status, dynamic, skips);
        }
    }
}

fn adjust_loss_scale(status: &mut Status, dynamic: DynamicScale, skipped: bool) {
    status.good_steps = status.good_steps.saturating_add(1);
    if skipped {
        (status.loss_scale, status.good_steps) =
            (status.loss_scale * dynamic.backoff_factor as f32, 0);
    } else if status.good_steps >= dynamic.growth_interval {
        (status.loss_scale, status.good_steps) =
            (status.loss_scale * dynamic.growth_factor as f32, 0);
    }
    status.loss_scale = status.loss_scale.clamp(MIN_LOSS_SCALE as f32, MAX_LOSS_SCALE as f32);
}
