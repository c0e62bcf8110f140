//! Decides which options a run has after a load, and where it stands in its schedule.

use std::fmt::Debug;

use super::pairs::{LoadOptions, Pair, mismatch};
use super::saved::{Checkpoint, SavedTensor};
use crate::check;
use crate::check::Checked;
use crate::error::Result;
use crate::model::description::Description;
use crate::model::group::Group;
use crate::model::options::{LossScale, StepOptions};
use crate::model::schedule::Schedule;
use crate::optimizer::run::TensorSettings;
use crate::step::status::Status;

const OWNER: &str = "cannot load the checkpoint";

/// The description and status with which the optimizer that has `own` goes on.
pub(super) fn after_load(
    own: &Description,
    checkpoint: &Checkpoint,
    pairs: &[&Pair],
    how: LoadOptions,
) -> Result<(Description, Status)> {
    let mut new = own.clone();
    if !how.keep_options {
        take_rules(&mut new, pairs)?;
        take_step_options(&mut new.options, checkpoint, how)
            .map_err(|problem| problem.of(OWNER))?;
    }
    let position = match checkpoint.options() {
        Some(saved) => saved_position(own, &new, checkpoint, saved, how),
        None => imported_position(own, &mut new, pairs, checkpoint, how),
    };
    let schedule_steps = position.map_err(|problem| problem.of(OWNER))?;
    new.check()?;
    let status = checkpoint.progress.status(&new.options);
    Ok((new, Status { schedule_steps, ..status }))
}

/// Groups are matched through their tensors. They may have been merged or split since the save,
/// but only where that hides no difference in options.
fn take_rules(description: &mut Description, pairs: &[&Pair]) -> Result<()> {
    let mut first_in_own = rustc_hash::FxHashMap::<_, &Pair>::default();
    let mut first_in_saved = first_in_own.clone();
    for &pair in pairs {
        let first = first_in_own.entry(pair.tensor.group).or_insert(pair);
        if first.saved_group.rule != pair.saved_group.rule {
            let problem = format_args!(
                "shares a group with {:?}, but was saved with other options; separate them, or load with `keep_options`",
                first.tensor.name
            );
            return Err(mismatch(pair.tensor, problem));
        }
        let first = first_in_saved.entry(pair.saved_tensor.group).or_insert(pair);
        if first.group.rule != pair.group.rule {
            let problem = format_args!(
                "was saved in one group with {:?}, but now has other options than it; load with `keep_options` to keep them",
                first.tensor.name
            );
            return Err(mismatch(pair.tensor, problem));
        }
        description.groups[pair.tensor.group.0] =
            Some(Group { rule: pair.saved_group.rule, ..*pair.group });
    }
    Ok(())
}

/// What a converted file does not know stays as the program has set it.
pub(super) fn take_tensor_settings(
    own: &mut TensorSettings,
    checkpoint: &Checkpoint,
    saved: &SavedTensor,
) {
    if checkpoint.has_options {
        *own = TensorSettings { lr_scale: saved.lr_scale, ..TensorSettings::default() };
    }
    own.frozen |= saved.frozen;
    if saved.column_rates.is_some() {
        own.column_rates.clone_from(&saved.column_rates);
    }
}

fn take_step_options(own: &mut StepOptions, checkpoint: &Checkpoint, how: LoadOptions) -> Checked {
    if let Some(saved) = checkpoint.options() {
        check_same_loop(own, &saved)?;
        *own = StepOptions {
            // The program decides whether it keeps an average, and whether it reads statistics.
            ema_decay: own.ema_decay.and(saved.ema_decay.or(own.ema_decay)),
            schedule: if how.restart_schedule { own.schedule } else { saved.schedule },
            statistics: own.statistics,
            ..saved
        };
    } else if let (Some(_), Some(scaler)) = (own.dynamic_scale(), checkpoint.scaler) {
        own.loss_scale = Some(LossScale::Dynamic(scaler));
    }
    Ok(())
}

/// These options say how the program makes and treats its gradients, which no file can change.
fn check_same_loop(own: &StepOptions, saved: &StepOptions) -> Checked {
    fn same<T: PartialEq + Debug>(option: &'static str, own: T, saved: T) -> Checked {
        let problem = format_args!(
            "was saved as {saved:?}, but is {own:?} here; give the optimizer the saved value, or load with `keep_options` to keep yours"
        );
        check::that(option, own == saved, problem)
    }
    // A program reads a dynamic scale from the optimizer, so any one suits it.
    if own.dynamic_scale().and(saved.dynamic_scale()).is_none() {
        same("loss_scale", own.loss_scale, saved.loss_scale)?;
    }
    same("grad_scale", own.grad_scale, saved.grad_scale)?;
    same("zero_grads", own.zero_grads, saved.zero_grads)?;
    same("max_grad_norm", own.max_grad_norm, saved.max_grad_norm)?;
    same("max_grad_value", own.max_grad_value, saved.max_grad_value)?;
    same("skip_non_finite", own.skip_non_finite, saved.skip_non_finite)
}

fn check_running(schedule: Schedule, position: u32) -> Checked {
    let problem = format_args!(
        "is not the saved one, and is already over at the saved step {position}; load with `restart_schedule` to start it afresh"
    );
    check::that("schedule", !schedule.has_ended(position), problem)
}

/// The position in the schedule, for a file that fusestep saved with the options `saved`.
fn saved_position(
    own: &Description,
    new: &Description,
    checkpoint: &Checkpoint,
    saved: StepOptions,
    how: LoadOptions,
) -> Checked<u32> {
    if how.restart_schedule {
        return Ok(0);
    }
    let (position, wanted) = (checkpoint.progress.schedule_steps, own.options.schedule);
    if new.options.schedule != saved.schedule {
        check_running(wanted, position)?;
    } else if wanted != saved.schedule
        && wanted != Schedule::default()
        // The program's own schedule took this form when a converted run was loaded.
        && wanted.with_warmup_from_zero() != Some(saved.schedule)
    {
        let problem = format_args!(
            "would be replaced by the saved one, which is over at step {position}; load with `keep_options` to go on with yours, or with `restart_schedule` to start yours afresh"
        );
        check::that("schedule", !saved.schedule.has_ended(position), problem)?;
    }
    Ok(position)
}

/// A group's rates in a converted file.
struct ImportedRate {
    group: usize,
    /// The rate of the next step, which the other program has already scheduled.
    next: f64,
    /// The rate before any schedule. Where the file lacks it, the program's own stands in.
    base: f64,
}

impl ImportedRate {
    fn follows_from(&self, factor: f64) -> bool {
        (self.base * factor - self.next).abs() <= 1e-6 * self.next + 1e-12 * self.base
    }
}

/// The position in the schedule, for a converted file. Unless the options are kept, this also sets
/// the rates and the warm-up of `new`, so that it goes on as the other program would have.
fn imported_position(
    own: &Description,
    new: &mut Description,
    pairs: &[&Pair],
    checkpoint: &Checkpoint,
    how: LoadOptions,
) -> Checked<u32> {
    let rate = |pair: &&Pair| {
        let initial = checkpoint.initial_rates[pair.saved_tensor.group.0];
        let (next, base) = (pair.saved_group.rule.lr(), initial.unwrap_or(pair.group.rule.lr()));
        ImportedRate { group: pair.tensor.group.0, next, base }
    };
    let rates: Vec<_> = pairs.iter().map(rate).collect();
    let StepOptions { mut schedule, lr_scale, .. } = own.options;
    let position = if how.restart_schedule { 0 } else { checkpoint.progress.schedule_steps };
    let agrees = |schedule: &Schedule| {
        rates.iter().all(|rate| rate.follows_from(lr_scale * schedule.factor(position)))
    };
    // The warm-up of `transformers` starts from zero, and so is one step behind `warmup_steps`.
    // If the rates show that the run is in such a warm-up, it goes on with it.
    if !(how.keep_options || how.restart_schedule || agrees(&schedule)) {
        schedule = schedule.with_warmup_from_zero().filter(agrees).unwrap_or(schedule);
        new.options.schedule = schedule;
    }
    let factor = |position| lr_scale * schedule.factor(position);
    // A finished run agrees with any schedule that is at zero, but its own has only just ended.
    let was_at_zero = position > 0 && factor(position - 1) == 0.0 && factor(position) == 0.0;
    if was_at_zero || (how.keep_options && !agrees(&schedule)) {
        check_running(schedule, position)?;
    }
    if how.keep_options {
        return Ok(position);
    }
    let factor = factor(position);
    for rate @ &ImportedRate { group, next, base } in &rates {
        let mut lr = base;
        if !how.restart_schedule && !rate.follows_from(factor) {
            lr = next / factor;
            // A rate of zero would stay so, and a warm-up would climb to another rate than meant.
            let climbs_elsewhere =
                schedule.is_warming_up(position) && (lr / base - 1.0).abs() > 0.01;
            let is_usable = factor > 0.0 && !rate.follows_from(0.0) && !climbs_elsewhere;
            let problem = format_args!(
                "is {next:e} for the converted run's next step, from a base of {base:e}, and this optimizer's schedule cannot go on from there with its factor of {factor} at step {position}; give it the run's schedule, or load with `restart_schedule` or `keep_options`"
            );
            check::that("lr", is_usable, problem)?;
        }
        new.groups[group] =
            new.groups[group].map(|old| Group { rule: old.rule.with_lr(lr), ..old });
    }
    Ok(position)
}
