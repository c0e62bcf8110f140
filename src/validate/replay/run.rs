//! Takes an optimizer through a case.

use super::case::Case;
use super::outcome::{History, Outcome};
use super::{file, parse};
use crate::error::Result;
use crate::model::options::StepOptions;
use crate::optimizer::blocking::block_on;
use crate::optimizer::engine::Backend;
use crate::optimizer::handle::Optimizer;

impl Case {
    /// Gives a new optimizer the starting weights.
    pub fn write_weights<B: Backend>(&self, optimizer: &mut Optimizer<B>) -> Result<()> {
        let mut tensors = self.description.tensors().zip(&self.file.tensors);
        tensors.try_for_each(|((id, _), tensor)| optimizer.write_weights(id, &tensor.values))
    }

    /// Runs the steps from the optimizer's present weights and state, and checks the expectations.
    pub fn run<B: Backend>(&self, optimizer: &mut Optimizer<B>) -> Result<Outcome> {
        block_on(self.run_async(optimizer))
    }

    /// [`run`](Self::run) without blocking.
    pub async fn run_async<B: Backend>(&self, optimizer: &mut Optimizer<B>) -> Result<Outcome> {
        let mut history = History::start(self, optimizer).await?;
        for (index, step) in self.file.steps.iter().enumerate() {
            self.set_up(optimizer, step).map_err(|error| parse::in_step(index, error))?;
            (0..step.repeat).try_for_each(|_| optimizer.step())?;
            history.observe(self, index, optimizer).await?;
        }
        // What lasts one step must not reach whatever the caller does next, such as a checkpoint.
        self.set_up(optimizer, &file::Step::default())?;
        for ((id, _), tensor) in self.description.tensors().zip(&self.file.tensors) {
            optimizer.set_frozen(id, tensor.frozen)?;
        }
        self.judge(optimizer, &history).await
    }

    fn set_up<B: Backend>(&self, optimizer: &mut Optimizer<B>, step: &file::Step) -> Result<()> {
        for (id, _) in self.description.groups().filter(|_| !step.options.is_empty()) {
            let rule = optimizer.description().group(id)?.rule;
            optimizer.set_rule(id, parse::rule(Some(rule), &step.options, "`options`")?)?;
        }
        let options = optimizer.description().options;
        optimizer.set_options(StepOptions { lr_scale: step.lr_scale, ..options })?;
        for ((id, _), tensor) in self.description.tensors().zip(&self.file.tensors) {
            let name = &tensor.name;
            let grads = step.grads.get(name);
            if let Some(grads) = grads {
                optimizer.write_grads(id, bytemuck::cast_slice(grads))?;
            }
            optimizer.set_frozen(id, tensor.frozen || grads.is_none())?;
            optimizer.write_mask(id, step.visible.get(name).map(Vec::as_slice))?;
            optimizer.set_column_rates(id, step.column_rates.get(name).map(Vec::as_slice))?;
        }
        Ok(())
    }
}
