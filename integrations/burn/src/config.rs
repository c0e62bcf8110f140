//! The choices that make an optimizer.

use burn::module::ParamGroup;
use burn::tensor::Device;
use fusestep::{Description, Group, Muon, Precision, StateFormat, StepOptions};

use crate::parameters::{Parameter, Survey};
use crate::{Error, FusedOptimizer};

/// Makes a [`FusedOptimizer`], as `AdamWConfig` makes one of Burn's.
///
/// A group is a rule, or a [`Group`] with a [`Precision`]. The rule's `lr` gives way to the rate
/// passed to each step, and the precision's `params` and `grads` to each parameter's own type.
#[derive(Clone, Debug)]
pub struct FusedConfig {
    base: Group,
    groups: Vec<(ParamGroup, Group)>,
    muon: Option<MuonSplit>,
    lr_scales: Vec<(ParamGroup, f64)>,
    options: StepOptions,
}

/// What [`FusedConfig::with_muon`] was given.
#[derive(Clone, Debug)]
struct MuonSplit {
    group: Group,
    lr_scale: f64,
    except: Vec<String>,
}

impl FusedConfig {
    /// Uses `group` for all parameters.
    pub fn new(group: impl Into<Group>) -> Self {
        Self {
            base: group.into(),
            groups: Vec::new(),
            muon: None,
            lr_scales: Vec::new(),
            options: StepOptions::default(),
        }
    }

    /// Uses `group` for some parameters. As in Burn, the last match wins.
    #[must_use]
    pub fn with_group(mut self, parameters: ParamGroup, group: impl Into<Group>) -> Self {
        self.groups.push((parameters, group.into()));
        self
    }

    /// Puts the matrices under Muon, at `lr_scale` times the rate passed to each step. Vectors keep
    /// the first rule, and so do parameters whose paths contain one of `except`. Name the embeddings
    /// and the output layer there. [`with_group`](Self::with_group) goes before this split.
    ///
    /// The matrices have the first rule's formats, except that 8-bit state becomes bf16.
    #[must_use]
    pub fn with_muon(self, muon: Muon, lr_scale: f64, except: &[&str]) -> Self {
        let state = self.base.precision.state.min(StateFormat::Bf16);
        let group = Group::new(muon).precision(Precision { state, ..self.base.precision });
        let except = except.iter().map(ToString::to_string).collect();
        Self { muon: Some(MuonSplit { group, lr_scale, except }), ..self }
    }

    /// Multiplies the rate of some parameters by `factor`, whatever their group. The last match wins.
    #[must_use]
    pub fn with_lr_scale(mut self, parameters: ParamGroup, factor: f64) -> Self {
        self.lr_scales.push((parameters, factor));
        self
    }

    /// Sets clipping, loss scaling, the moving average and the like. `zero_grads` has no effect,
    /// since Burn makes new gradients for each step.
    #[must_use]
    pub fn with_options(self, options: StepOptions) -> Self {
        // A gradient may share its memory with a tensor that the caller still uses.
        Self { options: StepOptions { zero_grads: false, ..options }, ..self }
    }

    /// Checks the options and makes an optimizer for parameters on `device`.
    ///
    /// Call this, or [`attach`](crate::attach), before the first tensor operation on the device.
    pub fn init(&self, device: &Device) -> Result<FusedOptimizer, Error> {
        let factors = self.lr_scales.iter().map(|&(_, factor)| factor);
        let mut factors = factors.chain(self.muon.iter().map(|muon| muon.lr_scale));
        if let Some(factor) = factors.find(|factor| !(0.0..f64::INFINITY).contains(factor)) {
            return Err(Error::LrScale { factor });
        }
        FusedOptimizer::new(self.clone(), device)
    }

    /// The groups and options, without tensors.
    pub(crate) fn description(&self) -> Description {
        let mut description = Description::new(self.base);
        description.options = self.options;
        for (_, group) in &self.groups {
            description.add_group(*group);
        }
        if let Some(muon) = &self.muon {
            description.add_group(muon.group);
        }
        description
    }

    /// A mistyped exception would put an embedding under Muon unnoticed.
    pub(crate) fn check_exceptions(&self, survey: &Survey) -> Result<(), Error> {
        let paths =
            || survey.parameters.iter().map(|each| &each.path).chain(survey.frozen.values());
        let mut parts = self.muon.iter().flat_map(|muon| &muon.except);
        match parts.find(|&part| !paths().any(|path| path.contains(part))) {
            Some(part) => Err(Error::UnknownException { part: part.clone() }),
            None => Ok(()),
        }
    }

    /// The split, if it is what decides the rule of `parameter`.
    fn muon_of(&self, parameter: &Parameter) -> Option<&MuonSplit> {
        self.muon.as_ref().filter(|muon| {
            parameter.shape.as_slice().len() > 1
                && !muon.except.iter().any(|part| parameter.path.contains(part))
                && last_match(&self.groups, parameter).is_none()
        })
    }

    pub(crate) fn group_of(&self, parameter: &Parameter) -> Group {
        let group = match self.muon_of(parameter) {
            Some(muon) => muon.group,
            None => last_match(&self.groups, parameter).unwrap_or(self.base),
        };
        let format = parameter.format;
        group.precision(Precision { params: format, grads: format, ..group.precision })
    }

    pub(crate) fn lr_scale_of(&self, parameter: &Parameter) -> f64 {
        let of_rule = self.muon_of(parameter).map_or(1.0, |muon| muon.lr_scale);
        of_rule * last_match(&self.lr_scales, parameter).unwrap_or(1.0)
    }
}

fn last_match<T: Copy>(choices: &[(ParamGroup, T)], parameter: &Parameter) -> Option<T> {
    let found =
        choices.iter().rfind(|(group, _)| group.matches(&parameter.id, Some(&parameter.path)));
    found.map(|&(_, choice)| choice)
}
