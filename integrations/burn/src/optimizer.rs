//! The optimizer and its step.

use std::path::Path;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, ModuleMapper, Param};
use burn::optim::GradientsParams;
use burn::tensor::{DType, Device, Shape, Tensor, TensorData};
use burn_cubecl::Cube;
use burn_cubecl::tensor::CubeTensor;
use fusestep::{Checkpoint, GpuOptimizer, GroupId, LoadOptions, Report, TensorId, Weights};
use rustc_hash::FxHashMap;

use crate::device::Handles;
use crate::fusion::{Pending, from_cube, into_cube};
use crate::memory::Lender;
use crate::parameters::{Emptied, Survey};
use crate::roster::Roster;
use crate::{Error, FusedConfig, Refused};

/// Updates all of a module's parameters together, on the device where Burn keeps them.
///
/// Make one with [`FusedConfig::init`].
pub struct FusedOptimizer {
    config: FusedConfig,
    handles: Handles,
    roster: Roster,
}

/// One parameter's part in a step.
struct Entry {
    tensor: TensorId,
    has_gradient: bool,
}

impl FusedOptimizer {
    pub(crate) fn new(config: FusedConfig, device: &Device) -> Result<Self, Error> {
        let handles = Handles::of(device)?;
        let roster = Roster::new(&handles.gpu, config.description())?;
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
        let (survey, entries, gradients) = match self.prepare(&lr.into(), &module, grads) {
            Ok(prepared) => prepared,
            Err(error) => return Err(Refused { error, module }),
        };
        let (emptied, weights) = Emptied::take(module, &survey, &self.handles.burn);
        let mut weights = into_cube(weights)().expect("Burn failed to compute the parameters");
        let outcome = gradients().ok_or(Error::FailedGradients).and_then(|gradients| {
            let roster = &mut self.roster;
            self.handles
                .exclusive(|lender| update(roster, lender, &entries, &mut weights, &gradients))
        });
        let module = emptied.refill(from_cube(weights));
        match outcome {
            Ok(()) => Ok(module),
            Err(error) => Err(Refused { error, module }),
        }
    }

    /// All that can be done while the module is whole: checks, rates and asking for the gradients.
    fn prepare(
        &mut self,
        lr: &ModuleLearningRate,
        module: &impl Module,
        grads: GradientsParams,
    ) -> Result<(Survey, Vec<Entry>, Pending), Error> {
        let (survey, gradients) = Survey::of(module, grads, &self.handles)?;
        let gradients = into_cube(gradients);
        let tensors = self.roster.enrol(&self.config, &survey)?;
        let core = &mut self.roster.core;
        let mut entries = Vec::with_capacity(tensors.len());
        for (parameter, tensor) in survey.parameters.iter().zip(tensors) {
            let group = core.description().tensor(tensor)?.group;
            core.set_lr(group, lr.lr_from_param(parameter.id, Some(&parameter.path)))?;
            entries.push(Entry { tensor, has_gradient: parameter.has_gradient });
        }
        // The first group has no tensors, but its rate is the one reported.
        core.set_lr(GroupId::default(), lr.base())?;
        Ok((survey, entries, gradients))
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

    /// A copy of `module` for inference, with the moving averages that `ema_decay` keeps in place of
    /// its weights. They pass through the host.
    pub fn average<M: Module>(&self, module: &M) -> Result<M, Error> {
        let mut averager = Averager { optimizer: self, outcome: Ok(()) };
        let averaged = module.valid().map(&mut averager);
        averager.outcome.map(|()| averaged)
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
/// are. `gradients` are those of the entries that have one.
fn update(
    roster: &mut Roster,
    mut lender: Lender,
    entries: &[Entry],
    weights: &mut [CubeTensor],
    gradients: &[CubeTensor],
) -> Result<(), Error> {
    let mut replacements = Vec::new();
    for (index, (entry, weights)) in entries.iter().zip(&*weights).enumerate() {
        // The last step's pin would count as a sharer.
        let is_new = roster.weights.remove(&entry.tensor).is_none();
        let (replacement, pinned) = lender.weights(weights, is_new)?;
        roster.core.bind_weights(entry.tensor, pinned.range.clone())?;
        roster.weights.insert(entry.tensor, pinned);
        replacements.extend(replacement.map(|replacement| (index, replacement)));
    }
    let mut lent = FxHashMap::with_capacity_and_hasher(gradients.len(), Default::default());
    for (entry, gradient) in entries.iter().filter(|entry| entry.has_gradient).zip(gradients) {
        lent.insert(entry.tensor, lender.gradient(gradient)?);
    }
    for &tensor in roster.tensors.values() {
        roster.core.bind_grads(tensor, lent.get(&tensor).map(|pinned| pinned.range.clone()))?;
    }
    lender.submit()?;
    roster.core.step()?;
    for (index, replacement) in replacements {
        weights[index] = replacement;
    }
    Ok(())
}

struct Averager<'a> {
    optimizer: &'a FusedOptimizer,
    outcome: Result<(), Error>,
}

impl ModuleMapper for Averager<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let FusedOptimizer { roster, handles, .. } = self.optimizer;
        let Some(&id) = roster.tensors.get(&param.id) else { return param };
        match roster.core.read_average(id) {
            Ok(values) => param.map(|weights| {
                let data = TensorData::new(values, weights.shape());
                Tensor::from_data(data, (&handles.burn, weights.dtype()))
            }),
            Err(error) => {
                self.outcome = Err(error.into());
                param
            }
        }
    }
}
