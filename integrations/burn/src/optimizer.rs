//! The optimizer and its step.

use std::path::Path;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, ParamGroup};
use burn::optim::GradientsParams;
use burn::tensor::{DType, Device, Shape, Tensor};
use burn_cubecl::Cube;
use burn_cubecl::tensor::CubeTensor;
use fusestep::{
    Checkpoint, GpuOptimizer, GroupId, LoadOptions, Norms, Report, StepOptions, Weights,
};

use crate::average::{averaged, evaluated};
use crate::device::Handles;
use crate::emptied::Emptied;
use crate::fusion::{Pending, from_cube, into_cube};
use crate::memory::Lender;
use crate::parameters::{Inputs, Survey};
use crate::roster::{ENROLLED, Roster};
use crate::{Error, FusedConfig, Refused};

/// Updates all of a module's parameters together, on the device where Burn keeps them.
///
/// Make one with [`FusedConfig::init`].
pub struct FusedOptimizer {
    config: FusedConfig,
    handles: Handles,
    roster: Roster,
}

impl FusedOptimizer {
    pub(crate) fn new(config: FusedConfig, device: &Device) -> Result<Self, Error> {
        let handles = Handles::of(device)?;
        let roster = Roster::new(&handles.gpu, &config)?;
        Ok(Self { config, handles, roster })
    }

    /// Updates the parameters that have a gradient, like Burn's `ModuleOptimizer::step`. It returns
    /// once the work is submitted.
    ///
    /// # Panics
    ///
    /// Where [`try_step`](Self::try_step) returns an error, since Burn's signature has no room for one.
    #[track_caller]
    pub fn step<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        module: M,
        grads: GradientsParams,
    ) -> M {
        match self.try_step(lr, module, grads) {
            Ok(module) => module,
            Err(refused) => panic!("{refused}"),
        }
    }

    /// [`step`](Self::step), but an error comes back with the unchanged module.
    ///
    /// # Panics
    ///
    /// If Burn failed to compute the module's own parameters, so that there is none to give back.
    pub fn try_step<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        module: M,
        grads: GradientsParams,
    ) -> Result<M, Refused<M>> {
        let (survey, inputs) = match self.prepare(&lr.into(), &module, grads) {
            Ok(prepared) => prepared,
            Err(error) => return Err(Refused { error, module }),
        };
        let (emptied, weights) = Emptied::take(module, &survey, &self.handles.burn);
        let mut weights = into_cube(weights)().expect("Burn failed to compute the parameters");
        let outcome = inputs().ok_or(Error::FailedGradients).and_then(|inputs| {
            let roster = &mut self.roster;
            self.handles.exclusive(|lender| update(roster, lender, &survey, &mut weights, &inputs))
        });
        let module = emptied.refill(from_cube(weights));
        match outcome {
            Ok(()) => Ok(module),
            Err(error) => Err(Refused { error, module }),
        }
    }

    /// All that can be done while the module is whole: checks, rates, and asking for the gradients,
    /// which are followed by the weights of the resting parameters.
    fn prepare(
        &mut self,
        lr: &ModuleLearningRate,
        module: &impl Module,
        grads: GradientsParams,
    ) -> Result<(Survey, Pending), Error> {
        let roster = &mut self.roster;
        // Only a run that is under way can have a step without any gradient on purpose.
        let expects_gradient = !grads.is_empty() || roster.core.description().tensors().len() == 0;
        let knows = |id, path: &str| roster.knows(id, path);
        let (mut survey, inputs) = Survey::of(module, grads, &self.handles, &knows)?;
        if expects_gradient && !survey.meets_gradient && !survey.parameters.is_empty() {
            return Err(Error::NoGradients);
        }
        // The first group has no tensors, but its rate is the one reported.
        roster.core.set_lr(GroupId::default(), lr.base())?;
        roster.enrol(&self.config, &survey)?;

        let (Inputs { gradients: mut tensors, resting }, options) =
            (inputs, roster.core.description().options);
        for (parameter, weights) in std::mem::take(&mut survey.resting).into_iter().zip(resting) {
            if options.ema_decay.is_some() && roster.fitting(&parameter).is_some() {
                survey.resting.push(parameter);
                tensors.push(weights);
            }
        }
        let inputs = into_cube(tensors);
        for parameter in &survey.parameters {
            let (member, rate) = (
                &roster.members[&parameter.id],
                lr.lr_from_param(parameter.id, Some(&parameter.path)),
            );
            roster.core.set_lr(member.group, rate * member.lr_scale)?;
        }
        Ok((survey, inputs))
    }

    /// Frees the state and the average of some parameters, and says how many there were. Use it for
    /// those that have left the module or are frozen for good. One that trains again starts afresh.
    ///
    /// Between a load and the next step, parameters are known only by their paths.
    pub fn forget(&mut self, parameters: &ParamGroup) -> Result<usize, Error> {
        self.roster.forget(parameters)
    }

    /// Changes the step options from the next step on, as the core's
    /// [`set_options`](fusestep::Optimizer::set_options) does. That can switch statistics on for
    /// single steps, and start the average late.
    pub fn set_options(&mut self, options: StepOptions) -> Result<(), Error> {
        let config = self.config.clone().with_options(options);
        self.roster.core.set_options(config.description().options)?;
        self.config = config;
        Ok(())
    }

    /// Makes the next step the first of the options' `schedule`.
    pub fn restart_schedule(&mut self) -> Result<(), Error> {
        Ok(self.roster.core.restart_schedule()?)
    }

    /// Multiplies `loss` by the current loss scale, without waiting for the device. Call `backward`
    /// on the result; the step divides the gradients again.
    ///
    /// The result is f32, since a scale can be too large for f16.
    pub fn scale_loss<const D: usize>(&self, loss: Tensor<D>) -> Result<Tensor<D>, Error> {
        self.handles.check("the loss", &loss)?;
        let source = self.roster.core.loss_scale_range();
        let scale = self.handles.exclusive(|mut lender| {
            let (scale, _pinned) = lender.copy_of(source, Shape::new([1; D]), DType::F32)?;
            lender.submit()?;
            Ok(scale)
        })?;
        let scale = from_cube(vec![scale]).remove(0);
        Ok(loss.cast(DType::F32) * Tensor::from_primitive::<Cube>(scale))
    }

    /// How the last step went: the gradient norm, the loss scale, whether it was skipped. Waits for it.
    pub fn report(&self) -> Result<Report, Error> {
        Ok(self.roster.core.report()?)
    }

    /// The path and the norms of each parameter that the last step updated, if that kept
    /// [`statistics`](StepOptions::statistics). Waits for it.
    pub fn statistics(&self) -> Result<Vec<(String, Norms)>, Error> {
        let (statistics, tensors) =
            (self.core().statistics()?, self.core().description().tensors());
        Ok(tensors
            .filter_map(|(id, tensor)| Some((tensor.name.clone(), statistics.get(id)?)))
            .collect())
    }

    /// A copy of `module` for inference, with the moving averages that `ema_decay` keeps in place of
    /// its weights. They pass through the host.
    pub fn average<M: Module>(&self, module: &M) -> Result<M, Error> {
        averaged(module, &self.roster, &self.config, &self.handles)
    }

    /// A copy of `module` for inference, with the weights that a Schedule-Free rule is to be judged
    /// by. Under other rules those are the module's own. They pass through the host.
    pub fn for_evaluation<M: Module>(&mut self, module: &M) -> Result<M, Error> {
        evaluated(module, &mut self.roster, &self.config, &self.handles)
    }

    /// Saves the optimizer's state atomically. The weights belong in the module's own record.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        Ok(self.roster.core.save(path)?)
    }

    /// Replaces the state with a saved one; the options stay those of the config. The next step
    /// matches it to the module's parameters by their paths. On an error nothing changes.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.load_from(&Checkpoint::open(path)?)
    }

    /// What [`save`](Self::save) writes.
    pub fn to_bytes(&self) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        self.roster.core.save_to(&mut bytes, Weights::None)?;
        Ok(bytes)
    }

    /// [`load`](Self::load) from an open checkpoint, such as `Checkpoint::from_bytes` gives.
    pub fn load_from(&mut self, checkpoint: &Checkpoint) -> Result<(), Error> {
        self.load_with(checkpoint, LoadOptions::default())
    }

    /// [`load_from`](Self::load_from) with choices: to restart the schedule, to drop an average, or
    /// to pass over saved weights. The config's options are kept whatever `keep_options` says.
    pub fn load_with(
        &mut self,
        checkpoint: &Checkpoint,
        options: LoadOptions,
    ) -> Result<(), Error> {
        self.roster = Roster::load(&self.handles.gpu, &self.config, checkpoint, options)?;
        Ok(())
    }

    /// The core optimizer, to read state or memory use. Its tensors are named by their paths.
    pub fn core(&self) -> &GpuOptimizer {
        &self.roster.core
    }

    /// The dispatches in the last step.
    pub fn dispatches(&mut self) -> Result<usize, Error> {
        Ok(self.roster.core.dispatches()?)
    }
}

/// Steps `weights`, replacing those that cannot be written in place. On an error they stay as they
/// are. `inputs` has the gradients, and then the weights of the resting parameters.
fn update(
    roster: &mut Roster,
    mut lender: Lender,
    survey: &Survey,
    weights: &mut [CubeTensor],
    inputs: &[CubeTensor],
) -> Result<(), Error> {
    let Roster { core, members, .. } = roster;
    for (_, member) in members.iter_mut().filter(|(id, _)| !survey.indices.contains_key(id)) {
        member.spare = None;
        core.set_aside(member.tensor)?;
    }
    let (mut replacements, mut gradients, mut inputs) = (Vec::new(), Vec::new(), inputs.iter());
    for (index, parameter) in survey.parameters.iter().enumerate() {
        let member = members.get_mut(&parameter.id).expect(ENROLLED);
        // The last step's pin would count as a sharer.
        member.weights = None;
        let (replacement, pinned) =
            lender.weights(&weights[index], !member.has_stepped, &mut member.spare)?;
        core.bind_weights(member.tensor, pinned.range.clone())?;
        (member.weights, member.has_stepped) = (Some(pinned), true);
        replacements.extend(replacement.map(|replacement| (index, replacement)));

        let gradient = survey.has_gradient[index].then(|| inputs.next()).flatten();
        let pinned = gradient.map(|gradient| lender.input(gradient)).transpose()?;
        core.bind_grads(member.tensor, pinned.as_ref().map(|pinned| pinned.range.clone()))?;
        gradients.extend(pinned);
    }
    for (parameter, weights) in survey.resting.iter().zip(inputs) {
        roster.bind_weights(parameter, lender.input(weights)?)?;
    }
    lender.submit()?;
    roster.core.step()?;
    for (index, replacement) in replacements {
        weights[index] = replacement;
    }
    Ok(())
}
