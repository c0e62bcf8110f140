//! The optimizer: everything that is the same on the GPU and on the CPU.

use super::blocking::block_on;
use super::engine::{Backend, Change, Setup};
use crate::check;
use crate::error::{Error, Result};
use crate::formats::int8::BLOCK;
use crate::model::description::{Description, Group, GroupId, TensorId};
use crate::model::layout::Array;
use crate::model::options::StepOptions;
use crate::rules::table::Rule;
use crate::step::status::{Report, Status};

/// In a list of row origins: the new row continues no old one.
pub const FRESH_ROW: u32 = u32::MAX;

/// Tensors, their state and the step that updates them.
///
/// Make a [`GpuOptimizer`](crate::GpuOptimizer), a [`CpuOptimizer`](crate::CpuOptimizer) or a
/// [`Reference`](crate::Reference). Calls that wait for the device have `_async` forms, which
/// are the ones to use in a browser.
#[derive(Debug)]
pub struct Optimizer<B> {
    pub(crate) setup: Setup,
    pub(crate) backend: B,
}

impl<B: Backend> Optimizer<B> {
    /// `backend` holds zeroed arrays for the checked `description`.
    pub(crate) fn start(description: Description, backend: B) -> Result<Self> {
        let tensors = description.tensors.len();
        let setup = Setup {
            description,
            frozen: vec![false; tensors],
            column_rates: vec![None; tensors],
            origin: None,
            half_loaded: false,
        };
        let mut optimizer = Self { setup, backend };
        let Self { setup: Setup { description, .. }, backend } = &mut optimizer;
        backend.write_status(&Status::new(&description.options))?;
        for (id, tensor) in description.tensors() {
            let word = description.initial_word(tensor, Array::Second);
            if word != 0 {
                for span in description.whole(id, Array::Second).pieces() {
                    let range = description.byte_range(&span);
                    let len = (range.end - range.start) as usize;
                    backend.write(
                        description,
                        &span,
                        &bytemuck::cast_slice(&vec![word; len.div_ceil(4)])[..len],
                    )?;
                }
            }
        }
        Ok(optimizer)
    }

    /// The groups, tensors and options as they are now.
    pub fn description(&self) -> &Description {
        &self.setup.description
    }

    /// Updates every tensor that has a gradient. On a GPU this submits the work and returns,
    /// waiting only when the device is many steps behind.
    pub fn step(&mut self) -> Result<()> {
        self.backend.step(self.setup.whole()?)
    }

    /// Waits until all submitted steps are done.
    pub fn wait(&self) -> Result<()> {
        self.backend.wait()
    }

    /// [`wait`](Self::wait) without blocking.
    pub async fn wait_async(&self) -> Result<()> {
        // A read queues behind all earlier work.
        self.backend.read_status().await.map(drop)
    }

    /// How the last submitted step went. Waits for it.
    pub fn report(&self) -> Result<Report> {
        block_on(self.report_async())
    }

    /// [`report`](Self::report) without blocking.
    pub async fn report_async(&self) -> Result<Report> {
        Ok(self.backend.read_status().await?.report())
    }

    /// The bytes allocated for tensors, state and tables. Borrowed memory does not count.
    pub fn held_bytes(&self) -> u64 {
        self.backend.held_bytes()
    }

    /// Changes a group's options from the next step on. The rule must stay the same, and keep
    /// the same state: a momentum can change, but not to or from zero.
    pub fn set_rule(&mut self, id: GroupId, rule: impl Into<Rule>) -> Result<()> {
        let description = &mut self.setup.description;
        let old = *description.group(id)?;
        let new = Group { rule: rule.into(), ..old };
        description.check_group(id, &new)?;
        if (new.rule.name(), new.rule.state_names()) != (old.rule.name(), old.rule.state_names()) {
            let problem = format!(
                "cannot change from {} to {}",
                old.rule.state_label(),
                new.rule.state_label()
            );
            return check::that("rule", false, problem)
                .map_err(|problem| problem.of(description.group_label(id)));
        }
        if new != old {
            description.groups[id.0] = new;
            self.backend.changed(Change::Numbers);
        }
        Ok(())
    }

    /// Changes a group's learning rate from the next step on.
    pub fn set_lr(&mut self, id: GroupId, lr: f64) -> Result<()> {
        self.set_rule(id, self.description().group(id)?.rule.with_lr(lr))
    }

    /// Changes the step options from the next step on. The average cannot be switched on or off,
    /// and the loss scale keeps its kind and starting value.
    ///
    /// Another schedule takes over at the present position, and is refused if it is over by then:
    /// call [`restart_schedule`](Self::restart_schedule) first. To know that, a change of schedule
    /// waits for the device. A browser cannot, and so does not check.
    pub fn set_options(&mut self, options: StepOptions) -> Result<()> {
        let old = self.setup.description.options;
        options
            .check()
            .and_then(|()| options.check_change_from(&old))
            .map_err(|problem| problem.of("step options"))?;
        if options.schedule != old.schedule && !cfg!(target_family = "wasm") {
            let position = block_on(self.backend.read_status())?.schedule_steps;
            let problem = format_args!(
                "is already over at step {position}; call `restart_schedule` first to start it afresh"
            );
            check::that("schedule", !options.schedule.has_ended(position), problem)
                .map_err(|problem| problem.of("step options"))?;
        }
        if options != old {
            self.setup.description.options = options;
            self.backend.changed(Change::Numbers);
        }
        let kernels = |of: StepOptions| (of.zero_grads, of.measures(), of.max_grad_value.is_some());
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
        self.backend.write_status(&Status { schedule_steps: 0, ..status })
    }

    /// Leaves a tensor out of the following steps, or takes it back in. A frozen tensor keeps its
    /// weights, state and step count, and its gradients are not read. Its average goes on, and
    /// `zero_grads` still clears its gradients. This is also how an owned tensor goes without a gradient for one step.
    pub fn set_frozen(&mut self, id: TensorId, frozen: bool) -> Result<()> {
        self.description().tensor(id)?;
        if std::mem::replace(&mut self.setup.frozen[id.0], frozen) != frozen {
            self.backend.changed(Change::Work);
        }
        Ok(())
    }

    /// Multiplies the learning rate by one factor per column, from the next step on.
    pub fn set_column_rates(&mut self, id: TensorId, factors: Option<&[f32]>) -> Result<()> {
        let tensor = self.description().tensor(id)?;
        if let Some(factors) = factors {
            tensor.check_column_rates(factors)?;
        }
        if self.setup.column_rates[id.0].as_deref() != factors {
            self.setup.column_rates[id.0] = factors.map(<[f32]>::to_vec);
            self.backend.changed(Change::Work);
        }
        Ok(())
    }

    /// Limits the following steps to the rows whose flag is not zero; `None` shows all again.
    /// The flags are copied. To use them in place, see
    /// [`bind_mask`](crate::GpuOptimizer::bind_mask) and [`Lent::mask`](crate::Lent::mask).
    pub fn write_mask(&mut self, id: TensorId, visible: Option<&[u32]>) -> Result<()> {
        self.description().tensor(id)?;
        if let Some(visible) = visible {
            self.description().check_mask(id, visible.len() as u64)?;
        }
        self.backend.write_mask(id, visible)
    }
}

impl Description {
    /// Checks that the tensor's rows can be told apart in its state.
    fn check_rows(&self, id: TensorId) -> Result<()> {
        let tensor = self.tensor(id)?;
        let row_len = tensor.row_len();
        if self.layout(tensor)[Array::Scales].is_some() && !row_len.is_multiple_of(BLOCK as u64) {
            return Err(tensor.invalid(format!(
                "int8 state has blocks of {BLOCK}, which would span its rows of {row_len}; use bf16 state to mask or resize it"
            )));
        }
        Ok(())
    }

    pub(crate) fn check_mask(&self, id: TensorId, flags: u64) -> Result<()> {
        self.check_rows(id)?;
        let tensor = &self.tensors[id.0];
        tensor.check_len("mask flags", tensor.rows(), flags)
    }

    /// The description after giving `ids`, which have equally many rows, `rows` rows each.
    pub(crate) fn resized(&self, ids: &[TensorId], rows: u64) -> Result<Self> {
        let mut resized = self.clone();
        let mut seen = vec![false; self.tensors.len()];
        for &id in ids {
            self.check_rows(id)?;
            let tensor = &self.tensors[id.0];
            tensor.check_len(
                "rows, like the others resized with it",
                self.tensors[ids[0].0].rows(),
                tensor.rows(),
            )?;
            if std::mem::replace(&mut seen[id.0], true) {
                return Err(Error::DuplicateTensor { tensor: tensor.name.clone() });
            }
            let first = resized.tensors[id.0].shape.first_mut();
            *first.ok_or_else(|| tensor.invalid("a scalar has no rows to resize"))? =
                rows.try_into().unwrap_or(usize::MAX);
        }
        resized.check()?;
        Ok(resized)
    }
}
