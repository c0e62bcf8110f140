//! The formats in which a group stores its tensors.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::formats::format::{Format, StateFormat};

/// How an updated weight becomes a 16-bit one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rounding {
    /// Up or down at random, so that the mean is exact and small updates add up.
    #[default]
    Stochastic,
    /// To the nearest value, which loses every update below half a unit in the last place.
    Nearest,
}

/// How a group's tensors are stored. The default is f32 throughout; maths is always in f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Precision {
    /// The weights.
    pub params: Format,
    /// The gradients.
    pub grads: Format,
    /// The moments.
    pub state: StateFormat,
    /// Update an f32 copy of 16-bit weights, and round it to nearest for them.
    pub master_weights: bool,
    /// For 16-bit weights without a master copy.
    pub rounding: Rounding,
}

impl Precision {
    /// bf16 weights, gradients and state: 8 bytes a parameter for Adam.
    pub const BF16: Self = Self {
        params: Format::Bf16,
        grads: Format::Bf16,
        state: StateFormat::Bf16,
        master_weights: false,
        rounding: Rounding::Stochastic,
    };
    /// bf16 weights and gradients with 8-bit state: 6.125 bytes a parameter for Adam.
    pub const COMPACT: Self = Self { state: StateFormat::Int8, ..Self::BF16 };

    pub(crate) fn has_master(&self) -> bool {
        self.master_weights && self.params != Format::F32
    }

    pub(crate) fn rounds_stochastically(&self) -> bool {
        self.rounding == Rounding::Stochastic && !self.has_master()
    }
}

impl fmt::Display for Precision {
    /// Weights, gradients and state, such as `bf16/bf16/int8`.
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let master = if self.has_master() { "+master" } else { "" };
        out.pad(&format!("{}{master}/{}/{}", self.params, self.grads, self.state))
    }
}
