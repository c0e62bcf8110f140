//! The choices that make an optimizer.

use burn::module::ParamGroup;
use burn::tensor::Device;
use fusestep::{Description, Group, Precision, StepOptions};

use crate::parameters::Parameter;
use crate::{Error, FusedOptimizer};

/// Makes a [`FusedOptimizer`], as `AdamWConfig` makes one of Burn's.
///
/// A group is a rule, or a [`Group`] with a [`Precision`]. The rule's `lr` gives way to the rate
/// passed to each step, and the precision's `params` and `grads` to each parameter's own type.
#[derive(Clone, Debug)]
pub struct FusedConfig {
    base: Group,
    groups: Vec<(ParamGroup, Group)>,
    lr_scales: Vec<(ParamGroup, f64)>,
    options: StepOptions,
}

impl FusedConfig {
    /// Uses `group` for all parameters.
    pub fn new(group: impl Into<Group>) -> Self {
        Self {
            base: group.into(),
            groups: Vec::new(),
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
        let mut factors = self.lr_scales.iter().map(|&(_, factor)| factor);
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
        description
    }

    pub(crate) fn group_of(&self, parameter: &Parameter) -> Group {
        let (group, format) =
            (last_match(&self.groups, parameter).unwrap_or(self.base), parameter.format);
        group.precision(Precision { params: format, grads: format, ..group.precision })
    }

    pub(crate) fn lr_scale_of(&self, parameter: &Parameter) -> f64 {
        last_match(&self.lr_scales, parameter).unwrap_or(1.0)
    }
}

fn last_match<T: Copy>(choices: &[(ParamGroup, T)], parameter: &Parameter) -> Option<T> {
    let found =
        choices.iter().rfind(|(group, _)| group.matches(&parameter.id, Some(&parameter.path)));
    found.map(|&(_, choice)| choice)
}
