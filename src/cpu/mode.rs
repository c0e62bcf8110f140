//! What the inner loop branches on.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::task::Task;
use crate::formats::format::Format::{Bf16, F16, F32};
use crate::formats::format::{Format, StateFormat};
use crate::math::simd::Order;
use crate::model::description::Group;
use crate::model::layout::PerArray;
use crate::model::options::StepOptions;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Mode {
    pub params: Format,
    pub grads: Format,
    pub state: StateFormat,
    pub master: bool,
    pub stochastic: bool,
    pub has_third: bool,
    pub average: bool,
    pub column_rates: bool,
    pub clips: bool,
    pub flushes: bool,
    pub order: Order,
}

/// The modes that have a copy of the loop to themselves, which saves up to half the time.
/// Only those without an f32 or f16 array may have their lanes in pairs.
pub(super) const COMMON: [Mode; 8] = [
    Mode::plain(F32, StateFormat::F32),
    Mode::plain(F32, StateFormat::Int8),
    Mode { order: Order::Pairs, ..Mode::plain(Bf16, StateFormat::Bf16) },
    Mode { order: Order::Pairs, ..Mode::plain(Bf16, StateFormat::Int8) },
    Mode::plain(Bf16, StateFormat::F32),
    Mode::plain(F16, StateFormat::F32),
    Mode { master: true, stochastic: false, ..Mode::plain(Bf16, StateFormat::F32) },
    Mode { master: true, stochastic: false, ..Mode::plain(F16, StateFormat::F32) },
];
/// Stands for a place in [`COMMON`] where a mode has none.
pub(super) const ANY: usize = COMMON.len();

/// By the instruction set's number of lanes. Copies for old or emulated ones would double the
/// time to build the crate.
pub(super) const fn has_common_loops(lanes: usize) -> bool {
    lanes > 4 || cfg!(target_arch = "aarch64")
}

fn lanes<S: Simd>(_: S) -> usize {
    S::f32s::LEN
}

impl Mode {
    const fn plain(format: Format, state: StateFormat) -> Self {
        Self {
            params: format,
            grads: format,
            state,
            master: false,
            stochastic: !matches!(format, F32),
            has_third: false,
            average: false,
            column_rates: false,
            clips: false,
            flushes: false,
            order: Order::Plain,
        }
    }

    /// With its place in [`COMMON`].
    pub fn new(
        level: Level,
        group: &Group,
        options: &StepOptions,
        task: &Task<f32>,
        column_rates: bool,
    ) -> (Self, usize) {
        let (precision, keeps) = (group.precision, group.rule.spec().keeps);
        let has_state = keeps != [false; 3];
        let mode = Self {
            params: precision.params,
            grads: precision.grads,
            state: if has_state { precision.state } else { StateFormat::F32 },
            master: precision.has_master(),
            stochastic: precision.rounds_stochastically() && precision.params != F32,
            has_third: keeps[2],
            average: options.ema_decay.is_some(),
            column_rates,
            clips: task.clips,
            flushes: task.flushes && has_state,
            order: Order::Plain,
        };
        let fits = |common: &Self| {
            // Without state, the loop for any format that has no blocks will do.
            let state = if !has_state && common.state == StateFormat::Bf16 {
                common.state
            } else {
                mode.state
            };
            *common == Self { order: common.order, state, ..mode }
        };
        let has_loops = has_common_loops(dispatch!(level, simd => lanes(simd)));
        COMMON
            .iter()
            .position(fits)
            .filter(|_| has_loops)
            .map_or((mode, ANY), |place| (COMMON[place], place))
    }

    /// The bytes that an element takes in each array but the scales.
    #[inline(always)]
    pub fn sizes(&self) -> PerArray<usize> {
        let state = self.state.elementwise().map_or(1, Format::size);
        let (f32s, scales) = (F32.size(), 0);
        PerArray([self.params.size(), self.grads.size(), state, state, f32s, f32s, f32s, scales])
    }
}
