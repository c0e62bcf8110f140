//! Common formats have a copy of the fast loop to themselves, in which every branch on the
//! configuration is compiled away. That saves up to half the time.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::numbers::Numbers;
use crate::formats::format::Format::{Bf16, F16, F32};
use crate::formats::format::{Format, StateFormat};
use crate::math::simd::Order;
use crate::rules::declaration::StateArray;
use crate::rules::table::Rule;
use crate::step::config::{Config, Formats};

const fn common(format: Format, state: StateFormat, master: bool) -> Option<Formats> {
    let stochastic = !master && !matches!(format, F32);
    Some(Formats { params: format, grads: format, state, master, stochastic })
}

/// The formats of each copy of the loop. The first copy is the general one.
pub(super) const SPECIALTIES: [Option<Formats>; 9] = [
    None,
    common(F32, StateFormat::F32, false),
    common(F32, StateFormat::Int8, false),
    common(Bf16, StateFormat::Bf16, false),
    common(Bf16, StateFormat::Int8, false),
    common(Bf16, StateFormat::F32, false),
    common(F16, StateFormat::F32, false),
    common(Bf16, StateFormat::F32, true),
    common(F16, StateFormat::F32, true),
];
pub(super) const GENERAL: usize = 0;
/// The specialty in which everything is f32. Every rule has a fast loop of its own for it.
pub(super) const ALL_F32: usize = 1;

/// Which copy of the loops takes a tensor.
#[derive(Clone, Copy)]
pub(super) struct Choice {
    /// Its place in [`SPECIALTIES`].
    pub specialty: usize,
    /// Whether it is for the tensor's rule alone.
    pub is_own: bool,
}

impl Choice {
    /// Whether this copy is compiled for an instruction set with that many lanes. Copies for old or
    /// emulated ones would double the time to build the crate.
    pub const fn exists(self, lanes: usize) -> bool {
        let is_x86 = cfg!(any(target_arch = "x86", target_arch = "x86_64"));
        match self.specialty {
            _ if lanes > 4 || cfg!(target_arch = "aarch64") => true,
            GENERAL => !(self.is_own && is_x86),
            _ => false,
        }
    }
}

fn lanes<S: Simd>(_: S) -> usize {
    S::f32s::LEN
}

/// Whether, of a rule's own loops, only the general one has this array.
pub(super) const fn is_rare(array: &StateArray) -> bool {
    array.optional && array.stays_f32
}

/// The order of lanes in a specialty's loop. They can be in pairs if no array is of f32 or f16.
pub(super) const fn lane_order(specialty: usize) -> Order {
    match SPECIALTIES[specialty] {
        Some(Formats { params: Bf16, state: StateFormat::Bf16 | StateFormat::Int8, .. }) => {
            Order::Pairs
        }
        _ => Order::Plain,
    }
}

/// `is_pooled` says whether estimates in f32 stand in for the last array of state.
pub(super) fn choose(
    level: Level,
    rule: &Rule,
    config: &Config,
    numbers: &Numbers,
    is_pooled: bool,
) -> Choice {
    let (lanes, formats) = (dispatch!(level, simd => lanes(simd)), config.formats);
    if is_pooled && formats.state != StateFormat::F32 {
        return Choice { specialty: GENERAL, is_own: false };
    }
    let own = Choice { specialty: GENERAL, is_own: true };
    let is_own = rule.declaration().has_own_loops && own.exists(lanes);
    let kept = rule.arrays().into_iter().flatten();
    // A specialty has all state in one format.
    let stands_out = |array: &StateArray| {
        let is_alone = is_own || Some(formats) == SPECIALTIES[ALL_F32];
        (array.stays_f32 && formats.state != StateFormat::F32) || (is_alone && is_rare(array))
    };
    let has_extras = config.clips_values
        || config.column_rates
        || config.average
        || numbers.flushes
        || numbers.grad_prescale != 1.0
        || kept.clone().any(stands_out);
    // Without state, the loop for bf16 state will do, whose lanes are in pairs.
    let in_pairs = (kept.count() == 0).then_some(Formats { state: StateFormat::Bf16, ..formats });
    let fits = |own: &Option<Formats>| own.is_some() && [Some(formats), in_pairs].contains(own);
    let special = SPECIALTIES.iter().position(fits).map(|specialty| Choice { specialty, is_own });
    let special = special.filter(|choice| !has_extras && choice.exists(lanes));
    special.unwrap_or(Choice { specialty: GENERAL, is_own })
}
