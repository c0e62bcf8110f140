//! Common formats have a copy of the fast loop to themselves, in which every branch on the
//! configuration is compiled away. That saves up to half the time.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::numbers::Numbers;
use crate::formats::format::Format::{Bf16, F16, F32};
use crate::formats::format::{Format, StateFormat};
use crate::math::simd::Order;
use crate::rules::declaration::{Declaration, StateArray};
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

/// By the instruction set's number of lanes. Copies for old or emulated ones would double the
/// time to build the crate.
pub(super) const fn has_specialties(lanes: usize) -> bool {
    lanes > 4 || cfg!(target_arch = "aarch64")
}

fn lanes<S: Simd>(_: S) -> usize {
    S::f32s::LEN
}

/// Whether only the general loop has this array.
pub(super) const fn is_rare(array: &StateArray) -> bool {
    array.optional && array.stays_f32
}

/// The order of lanes in a specialty's loop. They can be in pairs if no array is of f32 or f16.
pub(super) const fn lane_order(specialty: usize, arrays: &[StateArray]) -> Order {
    let keeps_f32 =
        matches!(arrays.last(), Some(StateArray { stays_f32: true, optional: false, .. }));
    match SPECIALTIES[specialty] {
        Some(Formats { params: Bf16, state: StateFormat::Bf16 | StateFormat::Int8, .. })
            if !keeps_f32 =>
        {
            Order::Pairs
        }
        _ => Order::Plain,
    }
}

/// Which of [`SPECIALTIES`] takes a tensor.
pub(super) fn choose(level: Level, config: &Config, numbers: &Numbers) -> usize {
    let kept = config
        .rule
        .into_iter()
        .flat_map(Declaration::arrays)
        .zip(config.keeps)
        .filter(|&(_, kept)| kept);
    let has_extras = config.clips_values
        || config.column_rates
        || config.average
        || numbers.flushes
        || numbers.grad_prescale != 1.0
        || kept.clone().any(|(array, _)| is_rare(array));
    if has_extras || !has_specialties(dispatch!(level, simd => lanes(simd))) {
        return GENERAL;
    }
    // Without state, the loop for bf16 state will do, whose lanes are in pairs.
    let in_pairs = Formats { state: StateFormat::Bf16, ..config.formats };
    let fits = |formats: &Option<Formats>| {
        *formats == Some(config.formats)
            || (*formats == Some(in_pairs) && kept.clone().count() == 0)
    };
    SPECIALTIES.iter().position(fits).unwrap_or(GENERAL)
}
