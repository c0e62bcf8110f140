//! Changes options between steps.

use super::blocking::block_on;
use super::engine::{Backend, Change};
use super::handle::Optimizer;
use super::run::{Swap, TensorSettings};
use crate::check;
use crate::error::Result;
use crate::model::group::{Group, GroupId};
use crate::model::layout::Lot;
use crate::model::options::StepOptions;
use crate::model::tensor::TensorId;
use crate::rules::table::Rule;
use crate::step::config::Config;
use crate::step::status::Status;

impl<B: Backend> Optimizer<B> {
    /// Changes a group's options from the next step on. The rule must stay the same, and keep
    /// the same state: a momentum can change, but not to or from zero. For other changes, which
    /// may cost state, there is [`replace_group`](Self::replace_group).
    pub fn set_rule(&mut self, id: GroupId, rule: impl Into<Rule>) -> Result<()> {
        let description = &mut self.run.description;
        let old = *description.group(id)?;
        let new = Group { rule: rule.into(), ..old };
        if new == old {
            return Ok(());
        }
        description.check_group(id, &new)?;
        let state = |rule: Rule| (rule.name(), rule.state_names(), rule.pooling());
        if state(new.rule) != state(old.rule) {
            let problem = format!(
                "cannot change from {} to {} here, since that would cost state; use `replace_group`",
                old.rule.state_label(),
                new.rule.state_label()
            );
            return check::that("rule", false, problem)
                .map_err(|problem| problem.of(description.group_label(id)));
        }
        description.groups[id.0] = Some(new);
        self.backend.changed(Change::Numbers);
        if new.rule.spec().iteration != old.rule.spec().iteration {
            self.backend.changed(Change::Work);
        }
        Ok(())
    }

    /// Changes a group's learning rate from the next step on.
    pub fn set_lr(&mut self, id: GroupId, lr: f64) -> Result<()> {
        self.set_rule(id, self.description().group(id)?.rule.with_lr(lr))
    }

    /// Changes the step options from the next step on. The loss scale keeps its kind and starting
    /// value.
    ///
    /// Setting `ema_decay` for the first time starts the average with the next applied step, and
    /// `None` drops it. On a GPU, submit recorded steps before either.
    ///
    /// Another schedule takes over at the present position, and is refused if it is over by then:
    /// call [`restart_schedule`](Self::restart_schedule) first. To know that, a change of schedule
    /// waits for the device. A browser cannot, so there only
    /// [`set_options_async`](Self::set_options_async) checks.
    pub fn set_options(&mut self, options: StepOptions) -> Result<()> {
        match cfg!(target_family = "wasm") {
            true => self.check_options(&options).and_then(|()| self.take_options(options)),
            false => block_on(self.set_options_async(options)),
        }
    }

    /// [`set_options`](Self::set_options) without blocking.
    pub async fn set_options_async(&mut self, options: StepOptions) -> Result<()> {
        self.check_options(&options)?;
        if options.schedule != self.description().options.schedule {
            let position = self.backend.read_status().await?.schedule_steps;
            let problem = format_args!(
                "is already over at step {position}; call `restart_schedule` first to start it afresh"
            );
            check::that("schedule", !options.schedule.has_ended(position), problem)
                .map_err(|problem| problem.of("step options"))?;
        }
        self.take_options(options)
    }

    fn check_options(&self, options: &StepOptions) -> Result<()> {
        options
            .check()
            .and_then(|()| options.check_change_from(&self.description().options))
            .map_err(|problem| problem.of("step options"))
    }

    fn take_options(&mut self, options: StepOptions) -> Result<()> {
        let old = self.run.description.options;
        if options.ema_decay.is_some() != old.ema_decay.is_some() {
            self.run.check_unswapped("drop the average")?;
            let mut new = self.description().clone();
            new.options = options;
            let all = self.run.positions(|_, _| true);
            self.backend.rehouse(&mut self.run, &new, &[(Lot::Copies, all)])?;
        }
        if options != old {
            self.run.description.options = options;
            self.backend.changed(Change::Numbers);
        }
        let kernels =
            |of: StepOptions| (Config::new(self.description().first_group(), &of), of.measures());
        if kernels(options) != kernels(old) {
            self.backend.changed(Change::Work);
        }
        Ok(())
    }

    /// Makes the next step the first of the schedule. Step counts and state go on as they were.
    /// It waits for the device, so submit recorded steps first.
    pub fn restart_schedule(&mut self) -> Result<()> {
        block_on(self.restart_schedule_async())
    }

    /// [`restart_schedule`](Self::restart_schedule) without blocking.
    pub async fn restart_schedule_async(&mut self) -> Result<()> {
        let status = self.backend.read_status().await?;
        self.backend.void_recorded_steps(&self.run)?;
        self.backend.write_status(&Status { schedule_steps: 0, ..status })
    }

    /// Leaves a tensor out of the following steps, or takes it back in. A frozen tensor keeps its
    /// weights, state and step count, and its gradients are not read. Its average goes on, and
    /// `zero_grads` still clears its gradients. This is also how an owned tensor goes without a
    /// gradient for one step.
    pub fn set_frozen(&mut self, id: TensorId, frozen: bool) -> Result<()> {
        self.set(id, frozen, |settings| &mut settings.frozen)
    }

    /// Multiplies one tensor's learning rate by `factor`, from the next step on. It starts at 1.
    pub fn set_lr_scale(&mut self, id: TensorId, factor: f32) -> Result<()> {
        self.description().tensor(id)?.check_lr_scale(factor)?;
        self.set(id, factor, |settings| &mut settings.lr_scale)
    }

    /// Multiplies the learning rate by one factor per column, from the next step on.
    pub fn set_column_rates(&mut self, id: TensorId, factors: Option<&[f32]>) -> Result<()> {
        let tensor = self.description().tensor(id)?;
        if let Some(factors) = factors {
            tensor.check_column_rates(&self.description().group_of(tensor).rule, factors)?;
        }
        self.set(id, factors.map(<[f32]>::to_vec), |settings| &mut settings.column_rates)
    }

    fn set<T: PartialEq>(
        &mut self,
        id: TensorId,
        value: T,
        field: fn(&mut TensorSettings) -> &mut T,
    ) -> Result<()> {
        let position = self.description().position(id)?;
        let setting = field(&mut self.run.records[position].settings);
        if *setting != value {
            *setting = value;
            self.backend.changed(Change::Work);
        }
        Ok(())
    }

    /// Limits the following steps to the rows whose flag is not zero; `None` shows all again.
    /// The flags are copied. To use them in place, see
    /// [`bind_mask`](crate::GpuOptimizer::bind_mask) and [`Lent::mask`](crate::Lent::mask).
    pub fn write_mask(&mut self, id: TensorId, visible: Option<&[u32]>) -> Result<()> {
        let (description, position) = (self.description(), self.description().position(id)?);
        if let Some(visible) = visible {
            description.check_mask(&description.tensors[position], visible.len() as u64)?;
        }
        self.backend.write_mask(&mut self.run, position, visible)?;
        self.run.records[position].awaits_mask = false;
        Ok(())
    }

    /// Puts the moving average in the place of the weights, rounded to nearest in their format, so
    /// that your kernels evaluate with it. The weights wait in a copy, and no step or save is taken
    /// until [`swap_back`](Self::swap_back). If the average is in place already, nothing happens.
    ///
    /// On a GPU, first submit the steps that you have recorded. Borrowed weights must be bound.
    pub fn swap_in_average(&mut self) -> Result<()> {
        self.swap(Swap::Average)
    }

    /// Puts the weights to evaluate with in the place of those that train, in the same way as
    /// [`swap_in_average`](Self::swap_in_average). Only [`ScheduleFreeAdamW`](crate::ScheduleFreeAdamW)
    /// tells the two apart. Other tensors stay as they are, so any training loop can call this.
    pub fn swap_in_evaluation_weights(&mut self) -> Result<()> {
        self.swap(Swap::Evaluation)
    }

    /// Restores the training weights bit for bit, if others are in their place.
    pub fn swap_back(&mut self) -> Result<()> {
        self.swap(Swap::Back)
    }

    pub(crate) fn swap(&mut self, swap: Swap) -> Result<()> {
        self.backend.swap_with(&mut self.run, swap, |backend, run| backend.swap(run, swap))
    }
}
