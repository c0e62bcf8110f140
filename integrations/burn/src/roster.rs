//! Matches Burn's parameters to the tensors of a core optimizer.
//!
//! Each tensor has a group of its own, since Burn can give each parameter its own rate. Groups that
//! differ only in numbers still share dispatches.

use burn::module::ParamId;
use fusestep::{
    Checkpoint, Description, Format, Gpu, GpuOptimizer, Group, LoadOptions, LossScale, Precision,
    Rounding, Schedule, StateFormat, Storage, Tensor, TensorId, Weights,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::memory::Pinned;
use crate::parameters::{Parameter, Survey};
use crate::{Error, FusedConfig};

pub(crate) struct Roster {
    pub core: GpuOptimizer,
    pub tensors: FxHashMap<ParamId, TensorId>,
    /// The weights as last bound. The core checks those of absent parameters too, so their memory
    /// must not go to another tensor.
    pub weights: FxHashMap<TensorId, Pinned>,
    /// Tensors from a checkpoint that no parameter has claimed yet, by name.
    unclaimed: FxHashMap<String, TensorId>,
}

impl Roster {
    pub fn new(gpu: &Gpu, description: Description) -> Result<Self, Error> {
        let unclaimed =
            description.tensors().map(|(id, tensor)| (tensor.name.clone(), id)).collect();
        let core = GpuOptimizer::new(gpu, description)?;
        Ok(Self { core, tensors: FxHashMap::default(), weights: FxHashMap::default(), unclaimed })
    }

    pub fn load(
        gpu: &Gpu,
        config: &FusedConfig,
        checkpoint: &Checkpoint,
        options: LoadOptions,
    ) -> Result<Self, Error> {
        let with_weights = checkpoint.tensors().find(|(_, saved)| saved.has_weights());
        if let (Some((tensor, _)), Weights::Auto | Weights::All) = (with_weights, options.weights) {
            return Err(Error::SavedWeights { path: tensor.name.clone() });
        }
        let (mut description, saved) = (config.description(), checkpoint.description());
        for (_, tensor) in saved.tensors() {
            add(&mut description, tensor.clone(), *saved.group(tensor.group)?);
        }
        let mut roster = Self::new(gpu, description)?;
        roster.core.load_from(
            checkpoint,
            LoadOptions { keep_options: true, weights: Weights::None, ..options },
        )?;
        Ok(roster)
    }

    /// The tensor of each parameter. Those not seen before get saved state, or else new state.
    pub fn enrol(&mut self, config: &FusedConfig, survey: &Survey) -> Result<Vec<TensorId>, Error> {
        let parameters = &survey.parameters;
        let mut newcomers = Vec::new();
        for parameter in parameters {
            match self.tensors.get(&parameter.id) {
                Some(&id) => self.check_fit(id, parameter, None)?,
                None => newcomers.push(parameter),
            }
        }
        if !newcomers.is_empty() {
            self.admit(config, survey, &newcomers)?;
        }
        Ok(parameters.iter().map(|parameter| self.tensors[&parameter.id]).collect())
    }

    fn admit(
        &mut self,
        config: &FusedConfig,
        survey: &Survey,
        newcomers: &[&Parameter],
    ) -> Result<(), Error> {
        let description = self.core.description();
        let claimed = self.tensors.values().map(|&id| Ok(description.tensor(id)?.name.clone()));
        let mut names = claimed.collect::<Result<FxHashSet<_>, Error>>()?;
        let (mut ids, mut added) = (Vec::new(), Vec::new());
        for &parameter in newcomers {
            let (name, group) =
                (unique_name(&parameter.path, &mut names), config.group_of(parameter));
            if let Some(&id) = self.unclaimed.get(&name) {
                self.check_fit(id, parameter, Some(group))?;
                self.core.set_rule(self.core.description().tensor(id)?.group, group.rule)?;
                ids.push((parameter.id, id));
            } else {
                added.push((parameter, name, group));
            }
        }
        // Growing comes last, since a later refusal could not undo it.
        if let Some(&(Parameter { path, .. }, ..)) = added.first() {
            if ids.is_empty() && self.tensors.is_empty() && !self.unclaimed.is_empty() {
                return Err(Error::OtherModule { path: path.clone() });
            }
            if self.tensors.is_empty() {
                self.check_not_renamed(survey, added.iter().map(|(parameter, ..)| *parameter))?;
            }
            let mut description = self.core.description().clone();
            for (parameter, name, group) in added {
                let tensor = Tensor::new(name, parameter.shape.as_slice());
                ids.push((parameter.id, add(&mut description, tensor, group)));
            }
            self.grow(description, path)?;
        }
        self.unclaimed.retain(|name, _| !names.contains(name));
        self.tensors.extend(ids);
        Ok(())
    }

    /// A parameter that was renamed since the save would start afresh beside its own saved state.
    fn check_not_renamed<'a>(
        &self,
        survey: &Survey,
        added: impl Iterator<Item = &'a Parameter>,
    ) -> Result<(), Error> {
        let trained = survey.parameters.iter().map(|parameter| &parameter.path);
        let paths: FxHashSet<_> = trained.chain(survey.frozen.values()).collect();
        let saved = self.core.description().tensors().map(|(_, tensor)| tensor);
        let orphans: FxHashMap<&[usize], _> = saved
            .filter(|tensor| !paths.contains(&tensor.name))
            .map(|tensor| (&tensor.shape[..], &tensor.name))
            .collect();
        for Parameter { path, shape, .. } in added {
            if let Some(&saved) = orphans.get(shape.as_slice()) {
                return Err(Error::MaybeRenamed { path: path.clone(), saved: saved.clone() });
            }
        }
        Ok(())
    }

    /// `group` is the one wanted for a parameter that claims saved state.
    fn check_fit(
        &self,
        id: TensorId,
        parameter: &Parameter,
        group: Option<Group>,
    ) -> Result<(), Error> {
        let description = self.core.description();
        let tensor = description.tensor(id)?;
        let precision = description.group(tensor.group)?.precision;
        let wanted = group.map_or(precision, |group| group.precision);
        let held = Fit::new(&tensor.shape, precision);
        let wanted = Fit::new(&parameter.shape, Precision { params: parameter.format, ..wanted });
        if held == wanted {
            return Ok(());
        }
        let [held, wanted] = [held, wanted].map(|fit| fit.to_string());
        Err(Error::Changed { path: parameter.path.clone(), held, wanted })
    }

    /// A core optimizer's tensors are fixed, so this moves the state to a larger one.
    fn grow(&mut self, mut description: Description, newcomer: &str) -> Result<(), Error> {
        let report = self.core.report()?;
        let options = &mut description.options;
        if report.applied_steps > 0
            && (options.ema_decay.is_some() || options.schedule != Schedule::default())
        {
            return Err(Error::LateParameter { path: newcomer.into() });
        }
        if let Some(LossScale::Dynamic(dynamic)) = &mut options.loss_scale {
            dynamic.init_scale = report.loss_scale.into();
        }
        let mut grown = GpuOptimizer::new(self.core.gpu(), description)?;
        for (id, _) in self.core.description().tensors() {
            grown.write_state(id, &self.core.read_state(id)?)?;
        }
        for (&id, weights) in &self.weights {
            grown.bind_weights(id, weights.range.clone())?;
        }
        self.core = grown;
        Ok(())
    }
}

/// What a tensor cannot change once it is allocated.
#[derive(PartialEq)]
struct Fit<'a> {
    shape: &'a [usize],
    params: Format,
    state: StateFormat,
    /// How an update reaches 16-bit weights.
    store: &'static str,
}

impl<'a> Fit<'a> {
    fn new(shape: &'a [usize], precision: Precision) -> Self {
        let store = match precision {
            Precision { params: Format::F32, .. } => "",
            Precision { master_weights: true, .. } => " and master weights",
            Precision { rounding: Rounding::Nearest, .. } => " and rounding to nearest",
            Precision { rounding: Rounding::Stochastic, .. } => " and stochastic rounding",
        };
        Self { shape, params: precision.params, state: precision.state, store }
    }
}

impl std::fmt::Display for Fit<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { shape, params, state, store } = self;
        write!(out, "{params} {shape:?} with {state} state{store}")
    }
}

fn add(description: &mut Description, tensor: Tensor, group: Group) -> TensorId {
    let group = description.add_group(group);
    description.add_tensor(tensor.group(group).storage(Storage::Borrowed))
}

/// Modules that take turns with one optimizer can have the same paths.
fn unique_name(path: &str, taken: &mut FxHashSet<String>) -> String {
    let (mut name, mut count) = (path.to_owned(), 1);
    while !taken.insert(name.clone()) {
        count += 1;
        name = format!("{path}#{count}");
    }
    name
}
