//! Whether a tensor's state suits a parameter.

use fusestep::{Format, Group, Precision, Rounding, StateFormat};

/// What must be equal for state to carry on as it is.
#[derive(PartialEq)]
pub(crate) struct Fit<'a> {
    shape: &'a [usize],
    params: Format,
    state: StateFormat,
    rule: &'static str,
    arrays: Vec<&'static str>,
    /// How an update reaches 16-bit weights.
    store: &'static str,
}

impl<'a> Fit<'a> {
    pub fn new(shape: &'a [usize], Group { rule, precision }: Group) -> Self {
        let store = match precision {
            Precision { params: Format::F32, .. } => "",
            Precision { master_weights: true, .. } => " and master weights",
            Precision { rounding: Rounding::Nearest, .. } => " and rounding to nearest",
            Precision { rounding: Rounding::Stochastic, .. } => " and stochastic rounding",
        };
        let Precision { params, state, .. } = precision;
        Self { shape, params, state, rule: rule.name(), arrays: rule.state_names(), store }
    }
}

impl std::fmt::Display for Fit<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { shape, params, state, rule, arrays, store } = self;
        write!(out, "{params} {shape:?} with {rule}'s {arrays:?} in {state}{store}")
    }
}
