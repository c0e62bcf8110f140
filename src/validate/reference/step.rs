//! A step as the manual describes it, one element at a time.

use super::backend::{InF64, Vectors};
use crate::math::guards::Guards;
use crate::math::number::HUGE;
use crate::model::layout::{Array, PerArray};
use crate::model::options::{DynamicScale, MAX_LOSS_SCALE, MIN_LOSS_SCALE};
use crate::model::tensor::Tensor;
use crate::optimizer::run::{Record, Run, TensorSettings};
use crate::rules::declaration::{ForKernel, Kernel, Step, Tick, Values};
use crate::rules::table::Rule;
use crate::step::status::{CHECKED, SKIPPED, Status, UNCHECKED};

/// The elements in the rows that the mask shows.
fn visible<'a>(
    tensor: &Tensor,
    mask: &'a Option<Vec<u32>>,
) -> impl Iterator<Item = usize> + use<'a> {
    let row_len = tensor.row_len() as usize;
    (0..tensor.elements() as usize)
        .filter(move |element| mask.as_ref().is_none_or(|mask| mask[element / row_len] != 0))
}

/// One tensor's update.
struct Update<'a> {
    tensor: &'a Tensor,
    rule: Rule,
    settings: &'a TensorSettings,
    home: &'a mut Vectors,
    lr_factor: f64,
    /// Unscales the gradients, and clips them by norm.
    grad_factor: f64,
    grad_limit: f64,
    max_weight: f64,
}

impl ForKernel for Update<'_> {
    type Output = ();

    fn call<K: Kernel>(self) {
        let Self { tensor, rule, settings, home, .. } = self;
        let (spec, row_len) = (rule.spec(), tensor.row_len() as usize);
        home.step = home.step.saturating_add(1);
        let tick = Tick {
            count: home.step.into(),
            lr: spec.lr * self.lr_factor * f64::from(settings.lr_scale),
        };
        let scalars = K::prepare(spec.options, tick, &mut home.running);
        let step = Step {
            options: spec.options,
            scalars,
            keeps: rule.arrays().map(|array| array.is_some()),
        };
        let (arrays, mut squares) = (&mut home.arrays, [0.0; 3]);
        for element in visible(tensor, &home.mask) {
            let (grad, weight) = (arrays[Array::Grads][element], arrays[Array::Weights][element]);
            if !grad.is_finite() || !weight.is_finite() {
                continue;
            }
            let grad = if spec.maximize { -grad } else { grad } * self.grad_factor;
            let column =
                settings.column_rates.as_ref().map_or(1.0, |rates| rates[element % row_len].into());
            let state =
                Array::STATE.map(|array| arrays[array].get(element).copied().unwrap_or(0.0));
            let clipped = grad.clamp(-self.grad_limit, self.grad_limit);
            let new =
                K::apply(&step, &mut Guards::Acting, column, clipped, Values { weight, state });
            let new_weight = new.weight.clamp(-self.max_weight, self.max_weight);
            arrays[Array::Weights][element] = new_weight;
            for (array, value) in Array::STATE.into_iter().zip(new.state) {
                if let Some(stored) = arrays[array].get_mut(element) {
                    *stored = value;
                }
            }
            for (sum, value) in squares.iter_mut().zip([grad, new_weight, new_weight - weight]) {
                *sum += value * value;
            }
        }
        home.norms = Some(squares.map(f64::sqrt));
    }
}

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
                rule.for_kernel(Update {
                    tensor,
                    rule,
                    settings,
                    home,
                    lr_factor,
                    grad_factor: unscale * clip,
                    grad_limit,
                    max_weight,
                });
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
