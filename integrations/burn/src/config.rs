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
    options: StepOptions,
}

impl FusedConfig {
    /// Uses `group` for all parameters.
    pub fn new(group: impl Into<Group>) -> Self {
        Self { base: group.into(), groups: Vec::new(), options: StepOptions::default() }
    }

    /// Uses `group` for some parameters. As in Burn, the last match wins.
    #[must_use]
    pub fn with_group(mut self, parameters: ParamGroup, group: impl Into<Group>) -> Self {
        self.groups.push((parameters, group.into()));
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
        let format = parameter.format;
        let matching = self
            .groups
            .iter()
            .rfind(|(group, _)| group.matches(&parameter.id, Some(&parameter.path)));
        let group = matching.map_or(self.base, |(_, group)| *group);
        group.precision(Precision { params: format, grads: format, ..group.precision })
    }
}
