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
    /// Whether elements share some of them.
    pooled: &'static str,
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
        let (arrays, shapes): (Vec<_>, Vec<_>) = rule.state_shapes(shape).into_iter().unzip();
        let is_pooled = shapes.iter().any(|own| !own.is_empty() && own != shape);
        let pooled = if is_pooled { " (pooled)" } else { "" };
        Self { shape, params, state, rule: rule.name(), arrays, pooled, store }
    }
}

impl std::fmt::Display for Fit<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { shape, params, state, rule, arrays, pooled, store } = self;
        write!(out, "{params} {shape:?} with {rule}'s {arrays:?}{pooled} in {state}{store}")
    }
}
