//! Keeps the tensors of a core optimizer in line with Burn's parameters, as those come and change.
//!
//! Each tensor has a group of its own, since Burn can give each parameter its own rate. Groups that
//! differ only in numbers still share dispatches.

use burn::module::{ParamGroup, ParamId};
use burn_cubecl::tensor::CubeTensor;
use fusestep::{
    Checkpoint, Gpu, GpuOptimizer, Group, GroupId, LoadOptions, Storage, Tensor, TensorId, Weights,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::fit::Fit;
use crate::memory::Pinned;
use crate::parameters::{Parameter, Survey};
use crate::unclaimed::{Unclaimed, name_with_id};
use crate::{Error, FusedConfig};

pub(crate) const ENROLLED: &str = "the surveyed parameters have been enrolled";

/// A parameter that has a tensor in the core.
pub(crate) struct Member {
    /// As it was last seen.
    pub parameter: Parameter,
    pub tensor: TensorId,
    pub group: GroupId,
    pub lr_scale: f64,
    /// The weights as last bound, which the core may still be asked to read.
    pub weights: Option<Pinned>,
    /// Memory for the weights of the next step, if it finds them shared.
    pub spare: Option<CubeTensor>,
    /// Whether a step has given it back to the module yet.
    pub has_stepped: bool,
}

pub(crate) struct Roster {
    pub core: GpuOptimizer,
    pub members: FxHashMap<ParamId, Member>,
    pub unclaimed: Unclaimed,
}

impl Roster {
    pub fn new(gpu: &Gpu, config: &FusedConfig) -> Result<Self, Error> {
        let core = GpuOptimizer::new(gpu, config.description())?;
        Ok(Self { core, members: FxHashMap::default(), unclaimed: Unclaimed::default() })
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
        let (mut roster, saved) = (Self::new(gpu, config)?, checkpoint.description());
        let tensors =
            saved.tensors().map(|(_, tensor)| Ok((tensor.clone(), *saved.group(tensor.group)?)));
        for tensor in roster.add_tensors(tensors.collect::<Result<_, Error>>()?)? {
            roster.core.set_aside(tensor)?;
        }
        let options = LoadOptions { keep_options: true, weights: Weights::None, ..options };
        roster.core.load_from(checkpoint, options)?;
        Ok(Self { unclaimed: Unclaimed::new(checkpoint), ..roster })
    }

    /// Whether the core may hold a tensor for this parameter.
    pub fn knows(&self, id: ParamId, path: &str) -> bool {
        self.members.contains_key(&id) || self.unclaimed.has(path)
    }

    /// The member whose tensor has the shape and type that `parameter` now has.
    pub fn fitting(&self, parameter: &Parameter) -> Option<&Member> {
        self.members.get(&parameter.id).filter(|member| member.parameter.is_like(parameter))
    }

    /// Lends the core a member's weights, which it will only read.
    pub fn bind_weights(&mut self, parameter: &Parameter, weights: Pinned) -> Result<(), Error> {
        let member = self.members.get_mut(&parameter.id).expect(ENROLLED);
        self.core.bind_weights(member.tensor, weights.range.clone())?;
        member.weights = Some(weights);
        Ok(())
    }

    /// Makes every parameter that trains a fitting member. A frozen one becomes a member only by
    /// claiming saved state.
    pub fn enrol(&mut self, config: &FusedConfig, survey: &Survey) -> Result<(), Error> {
        let is_news = |parameter: &&Parameter| {
            self.members.get(&parameter.id).is_none_or(|member| member.parameter != **parameter)
        };
        let trained: Vec<_> = survey.parameters.iter().filter(is_news).collect();
        let resting: Vec<_> = survey.resting.iter().filter(is_news).collect();
        if trained.is_empty() && resting.is_empty() {
            return Ok(());
        }

        if self.members.is_empty() {
            config.check_exceptions(survey)?;
        }

        // Saved state that does not fit is refused here, before anything changes.
        let (mut unclaimed, mut seated) = (self.unclaimed.clone(), Vec::new());
        let (mut added, mut changed) = (Vec::new(), Vec::new());
        for parameter in trained {
            match self.members.get(&parameter.id) {
                Some(member) if member.parameter.is_like(parameter) => {
                    seated.push((parameter, member.tensor))
                }
                Some(_) => changed.push(parameter),
                None => match unclaimed.claim(parameter)? {
                    Some(saved) => {
                        self.check_fit(saved.tensor, parameter, config)?;
                        seated.push((parameter, saved.tensor));
                    }
                    None => added.push(parameter),
                },
            }
        }
        for parameter in resting {
            let tensor = match self.members.contains_key(&parameter.id) {
                true => self.fitting(parameter).map(|member| member.tensor),
                false => {
                    let fits = |tensor| self.check_fit(tensor, parameter, config).is_ok();
                    unclaimed.claim_if(parameter, fits)
                }
            };
            seated.extend(tensor.map(|tensor| (parameter, tensor)));
        }
        if let (Some(first), true) = (added.first(), self.members.is_empty()) {
            if seated.is_empty() && !unclaimed.is_empty() {
                return Err(Error::OtherModule { path: first.path.clone() });
            }
            unclaimed.check_not_renamed(survey, &added)?;
        }

        for (parameter, tensor) in seated {
            self.seat(config, parameter, tensor)?;
        }
        self.unclaimed = unclaimed;
        for parameter in changed {
            self.replace(config, parameter)?;
        }
        self.add(config, &added)?;
        self.name_tensors()
    }

    /// For a parameter that claims the saved `tensor`.
    pub fn check_fit(
        &self,
        tensor: TensorId,
        parameter: &Parameter,
        config: &FusedConfig,
    ) -> Result<(), Error> {
        let description = self.core.description();
        let tensor = description.tensor(tensor)?;
        let saved = Fit::new(&tensor.shape, *description.group(tensor.group)?);
        let wanted = Fit::new(parameter.shape.as_slice(), config.group_of(parameter));
        if saved == wanted {
            return Ok(());
        }
        let [saved, wanted] = [saved, wanted].map(|fit| fit.to_string());
        Err(Error::Misfit { path: parameter.path.clone(), saved, wanted })
    }

    /// Makes `tensor` that of `parameter`, with the options that the config has for its path.
    fn seat(
        &mut self,
        config: &FusedConfig,
        parameter: &Parameter,
        tensor: TensorId,
    ) -> Result<(), Error> {
        let group = self.core.description().tensor(tensor)?.group;
        let (held, wanted) = (*self.core.description().group(group)?, config.group_of(parameter));
        if Fit::new(&[], held) == Fit::new(&[], wanted) {
            self.core.set_rule(group, wanted.rule.with_lr(held.rule.lr()))?;
        } else {
            self.core.replace_group(group, wanted)?;
        }
        let old = self.members.remove(&parameter.id);
        let (weights, has_stepped) =
            old.map_or((None, false), |old| (old.weights, old.has_stepped));
        let (lr_scale, parameter) = (config.lr_scale_of(parameter), parameter.clone());
        self.members.insert(
            parameter.id,
            Member { parameter, tensor, group, lr_scale, weights, spare: None, has_stepped },
        );
        Ok(())
    }

    /// Gives a member a new tensor, because its shape or its type has changed. If the shape is the
    /// same, its state and its average carry over.
    fn replace(&mut self, config: &FusedConfig, parameter: &Parameter) -> Result<(), Error> {
        let Member { parameter: old, tensor, group, .. } = &self.members[&parameter.id];
        let (tensor, description) = (*tensor, self.core.description());
        let [held, wanted] = [*description.group(*group)?, config.group_of(parameter)]
            .map(|Group { rule, .. }| (rule.name(), rule.state_shapes(parameter.shape.as_slice())));
        let carries = old.shape == parameter.shape && held == wanted;
        let has_average = carries && description.options.ema_decay.is_some();
        let state = carries.then(|| self.core.read_state(tensor)).transpose()?;
        let average = has_average.then(|| self.core.read_average(tensor)).transpose()?;
        self.remove(&[tensor])?;
        self.add(config, &[parameter])?;
        let tensor = self.members[&parameter.id].tensor;
        if let Some(state) = state.filter(|state| state.step > 0) {
            self.core.write_state(tensor, &state)?;
        }
        if let Some(average) = average {
            self.core.write_average(tensor, &average)?;
        }
        Ok(())
    }

    fn add(&mut self, config: &FusedConfig, parameters: &[&Parameter]) -> Result<(), Error> {
        let describe = |&parameter: &&Parameter| {
            (
                Tensor::new(name_with_id(parameter), parameter.shape.as_slice()),
                config.group_of(parameter),
            )
        };
        let tensors = self.add_tensors(parameters.iter().map(describe).collect())?;
        (parameters.iter().zip(tensors))
            .try_for_each(|(parameter, tensor)| self.seat(config, parameter, tensor))
    }

    fn add_tensors(&mut self, tensors: Vec<(Tensor, Group)>) -> Result<Vec<TensorId>, Error> {
        let mut grouped = Vec::with_capacity(tensors.len());
        for (tensor, group) in tensors {
            grouped.push(tensor.group(self.core.add_group(group)?).storage(Storage::Borrowed));
        }
        Ok(self.core.add_tensors(grouped)?)
    }

    /// Drops the tensors of the parameters that `group` matches, and says how many there were.
    pub fn forget(&mut self, group: &ParamGroup) -> Result<usize, Error> {
        let mut tensors = self.unclaimed.matching(group);
        let matches = |Member { parameter, .. }: &&Member| {
            group.matches(&parameter.id, Some(&parameter.path))
        };
        tensors.extend(self.members.values().filter(matches).map(|member| member.tensor));
        self.remove(&tensors)?;
        self.name_tensors()?;
        Ok(tensors.len())
    }

    fn remove(&mut self, tensors: &[TensorId]) -> Result<(), Error> {
        let group_of = |&tensor| Ok(self.core.description().tensor(tensor)?.group);
        let groups = tensors.iter().map(group_of).collect::<Result<Vec<_>, Error>>()?;
        self.core.remove_tensors(tensors)?;
        let removed: FxHashSet<_> = tensors.iter().copied().collect();
        self.members.retain(|_, member| !removed.contains(&member.tensor));
        self.unclaimed.remove(&removed);
        Ok(groups.into_iter().try_for_each(|group| self.core.remove_group(group))?)
    }

    /// Names each member's tensor as a checkpoint should, which is by its present path.
    fn name_tensors(&mut self) -> Result<(), Error> {
        let mut sharers = FxHashMap::<_, usize>::default();
        for member in self.members.values() {
            *sharers.entry(&member.parameter.path).or_default() += 1;
        }
        let (mut ids, mut names) = (Vec::new(), Vec::new());
        for Member { parameter, tensor, .. } in self.members.values() {
            let is_alone = sharers[&parameter.path] == 1 && !self.unclaimed.has(&parameter.path);
            let name = if is_alone { parameter.path.clone() } else { name_with_id(parameter) };
            if self.core.find(&name) != Some(*tensor) {
                ids.push(parameter.id);
                names.push((*tensor, name));
            }
        }
        if names.is_empty() {
            return Ok(());
        }
        for (id, tensor) in ids.into_iter().zip(self.core.rename_tensors(&names)?) {
            self.members.entry(id).and_modify(|member| member.tensor = tensor);
        }
        Ok(())
    }
}
