//! What a step's kernels branch on. A GPU builds a pipeline for each configuration, and the CPU
//! picks a loop by it. Numbers are data, and decide nothing here.

use crate::formats::format::{Format, StateFormat};
use crate::model::group::Group;
use crate::model::layout::Coding;
use crate::model::options::StepOptions;
use crate::rules::declaration::{Declaration, MAX_ARRAYS};

/// How a group's arrays are stored, without the choices that make no difference to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Formats {
    pub params: Format,
    pub grads: Format,
    pub state: StateFormat,
    pub master: bool,
    /// Whether weights are rounded with noise.
    pub stochastic: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Config {
    /// `None` for a kernel that applies no rule.
    pub rule: Option<&'static Declaration>,
    /// Which of the rule's arrays there are.
    pub keeps: [bool; MAX_ARRAYS],
    /// Whether tensors that have a pool use it.
    pub pools: bool,
    pub formats: Formats,
    pub clips_values: bool,
    pub column_rates: bool,
    pub average: bool,
    pub zero_grads: bool,
    pub statistics: bool,
}

impl Config {
    /// For a tensor of `group` without column rates.
    pub fn new(group: &Group, options: &StepOptions) -> Self {
        let (precision, arrays) = (group.precision, group.rule.arrays());
        let follows_format = arrays.iter().flatten().any(|array| !array.stays_f32);
        Self {
            rule: Some(group.rule.declaration()),
            keeps: arrays.map(|array| array.is_some()),
            pools: group.rule.pooling().is_some(),
            formats: Formats {
                params: precision.params,
                grads: precision.grads,
                state: if follows_format { precision.state } else { StateFormat::F32 },
                master: precision.has_master(),
                stochastic: precision.rounds_stochastically() && precision.params != Format::F32,
            },
            clips_values: options.max_grad_value.is_some(),
            column_rates: false,
            average: options.ema_decay.is_some(),
            zero_grads: options.zero_grads,
            statistics: options.statistics,
        }
    }

    /// The place of the array that a tensor's pool stands in for.
    pub fn pooled_slot(&self) -> Option<usize> {
        Some(self.rule.filter(|_| self.pools)?.pooling?.slot)
    }

    /// Whether the rule's tensors go through an iteration before their update.
    pub fn iterates(&self) -> bool {
        self.rule.is_some_and(|rule| rule.iterates)
    }

    /// How the rule's array in `slot` is stored, if it is kept.
    pub fn state_coding(&self, slot: usize) -> Option<Coding> {
        let array = self.rule.filter(|_| self.keeps[slot])?.arrays()[slot];
        Some(Coding::of_state(&array, self.formats.state))
    }
}
