//! One vector's step: load, widen, apply the rule, round once, store. Twin: `shaders/quad.wgsl`.

use std::marker::PhantomData;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, mask32x16};

use super::kernels::{Apply, Kernels};
use super::numbers::Numbers;
use super::specialty::{GENERAL, SPECIALTIES, is_rare, lane_order};
use super::vector::Vector;
use crate::formats::blocks::Coder;
use crate::formats::format::{Format, StateFormat};
use crate::formats::int8::SignedCode;
use crate::formats::weights::next_average;
use crate::math::guards::{Guards, HARMLESS};
use crate::math::noise::{Draw, Noise};
use crate::math::number::{HUGE, Number};
use crate::math::simd::{LANES, Order};
use crate::model::layout::{Array, Coding, PerArray};
use crate::rules::declaration::{MAX_ARRAYS, StateArray, Values};
use crate::rules::table::Rule;
use crate::step::config::Config;

/// What a loop needs to know besides its elements.
#[derive(Clone, Copy)]
pub(super) struct Task<'a> {
    pub rule: &'a Rule,
    pub config: Config,
    /// How each array of state is stored, if it is kept.
    pub codings: [Option<Coding>; MAX_ARRAYS],
    pub signed_code: SignedCode,
    pub numbers: Numbers<'a>,
    /// Whether the loop stores nothing, and only sums the squares of the old and the new weights.
    pub surveys: bool,
    /// That of the tensor's fast loop. The guarded loop shares its tiles, so it must agree.
    pub order: Order,
}

/// The elements to update, in arrays that start with the first of them.
pub(super) struct Tile<'a> {
    /// They may go on past the tile.
    pub arrays: PerArray<&'a mut [u8]>,
    /// The first element's position in the tensor.
    pub position: usize,
    /// How many vectors ahead to fetch.
    pub ahead: usize,
    /// Only for 8-bit state.
    pub coder: Option<&'a mut Coder>,
}

/// What the rule has made of a vector.
pub(super) struct Outcome<S: Simd> {
    pub new: Values<f32x16<S>>,
    /// The gradients after scaling, before they are clipped by value.
    pub scaled_grad: f32x16<S>,
    /// Whether it was computed without guards, and one of them might have acted.
    pub needs_guards: bool,
}

/// Moves along a tile, in the loop for one of the [`SPECIALTIES`].
pub(super) struct Cursor<'a, S: Simd, K, const SPECIALTY: usize, const GUARDED: bool> {
    given: Task<'a>,
    tile: Tile<'a>,
    vector: Vector<S, GUARDED>,
    noise: Noise<S>,
    kernel: PhantomData<K>,
}

impl<'a, S: Simd, K: Kernels, const SPECIALTY: usize, const GUARDED: bool>
    Cursor<'a, S, K, SPECIALTY, GUARDED>
{
    /// Takes copies, or every store might have changed the originals.
    #[cfg_attr(optimized, inline(always))]
    pub fn new(simd: S, task: &Task<'a>, tile: &'a mut Tile, index: usize) -> Self {
        let PerArray([weights, grads, state_0, state_1, state_2, _, master, average, _]) =
            &mut tile.arrays;
        let arrays = PerArray([
            &mut **weights,
            grads,
            state_0,
            state_1,
            state_2,
            &mut [],
            master,
            average,
            &mut [],
        ]);
        let tile = Tile { arrays, coder: tile.coder.as_deref_mut(), ..*tile };
        let noise = tile.noise(simd, Self::known(*task).order, task.numbers.noise_key, index);
        Self {
            given: *task,
            vector: Vector { simd, index, ahead: tile.ahead },
            tile,
            noise,
            kernel: PhantomData,
        }
    }

    /// The same task, with constants for all that this loop is compiled for.
    #[cfg_attr(optimized, inline(always))]
    fn known(mut task: Task<'a>) -> Task<'a> {
        let Task { config, numbers, order, signed_code, surveys, .. } = &mut task;
        if let Some(formats) = const { SPECIALTIES[SPECIALTY] } {
            *config = Config {
                formats,
                clips_values: false,
                column_rates: false,
                average: false,
                ..*config
            };
            (numbers.flushes, numbers.grad_prescale) = (false, 1.0);
        }
        if !GUARDED {
            *order = const { lane_order(SPECIALTY) };
        }
        if let Some(rule) = const { K::ONLY } {
            *signed_code = rule.signed_code();
            *surveys &= rule.rate_factor.is_some();
        }
        let [first, second, third] = numbers.step.keeps;
        numbers.step.keeps =
            [Self::keeps::<0>(first), Self::keeps::<1>(second), Self::keeps::<2>(third)];
        task
    }

    /// The array in `slot`, if this loop is for one rule and that has one there.
    const fn declared(slot: usize) -> Option<&'static StateArray> {
        match K::ONLY {
            Some(rule) => rule.array(slot),
            None => None,
        }
    }

    #[cfg_attr(optimized, inline(always))]
    fn keeps<const SLOT: usize>(by_options: bool) -> bool {
        match const { Self::declared(SLOT) } {
            Some(array) => {
                (SPECIALTY == GENERAL || !is_rare(array)) && (by_options || !array.optional)
            }
            None => by_options && const { K::ONLY.is_none() },
        }
    }

    /// How each array of state is stored, if it is kept.
    #[cfg_attr(optimized, inline(always))]
    fn coding<const SLOT: usize>(&self) -> Option<Coding> {
        let Task { config, numbers, codings, .. } = Self::known(self.given);
        match const { Self::declared(SLOT) } {
            _ if !numbers.step.keeps[SLOT] => None,
            Some(array) => Some(Coding::of_state(array, config.formats.state)),
            None if SPECIALTY == GENERAL => codings[SLOT],
            None => Some(Coding::of_format(config.formats.state)),
        }
    }

    #[cfg_attr(optimized, inline(always))]
    pub fn index(&self) -> usize {
        self.vector.index
    }

    #[cfg_attr(optimized, inline(always))]
    pub fn surveys(&self) -> bool {
        Self::known(self.given).surveys
    }

    /// Moves on to the next vector without storing this one.
    #[cfg_attr(optimized, inline(always))]
    pub fn skip(&mut self) {
        self.vector.index += 1;
    }

    #[cfg_attr(optimized, inline(always))]
    pub fn seek(&mut self, index: usize, ahead: usize) {
        let Task { config: Config { formats, .. }, numbers, order, .. } = Self::known(self.given);
        self.vector = Vector { index, ahead, ..self.vector };
        if formats.stochastic || formats.state != StateFormat::F32 {
            self.noise = self.tile.noise(self.vector.simd, order, numbers.noise_key, index);
        }
    }

    /// Once for all vectors up to `end`, which lets the compiler drop the loop's checks.
    #[cfg_attr(optimized, inline(always))]
    pub fn check_bounds(&self, end: usize) {
        let formats = Self::known(self.given).config.formats;
        self.check_holds(Array::Weights, Some(Coding::Float(formats.params)), end);
        self.check_holds(Array::Grads, Some(Coding::Float(formats.grads)), end);
        self.check_holds(Array::State(0), self.coding::<0>(), end);
        self.check_holds(Array::State(1), self.coding::<1>(), end);
        self.check_holds(Array::State(2), self.coding::<2>(), end);
    }

    #[cfg_attr(optimized, inline(always))]
    fn check_holds(&self, array: Array, coding: Option<Coding>, end: usize) {
        if let Some(coding) = coding {
            assert!(end <= self.tile.arrays[array].len() / (LANES * coding.element_size()));
        }
    }

    /// Zero for an array that is not kept, or is kept as codes.
    #[cfg_attr(optimized, inline(always))]
    fn load_state<const SLOT: usize>(&self) -> f32x16<S> {
        match self.coding::<SLOT>() {
            Some(Coding::Float(format)) => self.vector.load(
                format,
                Self::known(self.given).order,
                self.tile.arrays[Array::State(SLOT)],
            ),
            _ => f32x16::splat(self.vector.simd, 0.0),
        }
    }

    /// The gradients, and the old values.
    #[cfg_attr(optimized, inline(always))]
    pub fn load(&self) -> (f32x16<S>, Values<f32x16<S>>) {
        let (Task { config: Config { formats, .. }, order, signed_code, .. }, vector) =
            (Self::known(self.given), self.vector);
        let PerArray([weights, grads, signed, roots, .., master, _, _]) = &self.tile.arrays;
        let grad = vector.load(formats.grads, order, grads);
        let weight = vector.load_weights(
            formats.params,
            order,
            weights,
            formats.master.then_some(&**master),
        );
        let mut state = [self.load_state::<0>(), self.load_state::<1>(), self.load_state::<2>()];
        if self.coding::<0>() == Some(Coding::Codes) {
            let coder = self.tile.coder.as_ref().expect("8-bit state has a coder");
            let roots = if self.coding::<1>() == Some(Coding::Codes) {
                Some(vector.codes(roots))
            } else {
                None
            };
            let (first, second) =
                coder.get(order, signed_code, vector.index, vector.codes(signed), roots);
            (state[0], state[1]) = (first, if roots.is_some() { second } else { state[1] });
        }
        (grad, Values { weight, state })
    }

    #[cfg_attr(optimized, inline(always))]
    pub fn apply(&self, grad: f32x16<S>, mut old: Values<f32x16<S>>) -> Outcome<S> {
        let Task { rule, config, numbers, .. } = Self::known(self.given);
        let (simd, one) = (grad.simd, grad.constant(1.0));
        // From one, the sum is never subnormal, which would be slow.
        let mut guards = if GUARDED { Guards::Acting } else { Guards::Watching(one) };
        let prescaled =
            if numbers.grad_prescale == 1.0 { grad } else { grad.times(numbers.grad_prescale) };
        let scaled_grad = guards.within(prescaled.times(numbers.grad_scale), HUGE);
        let grad =
            if config.clips_values { scaled_grad.within(numbers.grad_limit) } else { scaled_grad };
        if numbers.flushes {
            old.state = [flush(old.state[0]), flush(old.state[1]), flush(old.state[2])];
        }
        let mut column = one;
        if config.column_rates {
            let first =
                (self.tile.position + self.index() * LANES) % (numbers.column_rates.len() - LANES);
            column = f32x16::from_slice(simd, &numbers.column_rates[first..first + LANES]);
        }

        let apply = Apply { step: &numbers.step, guards: &mut guards, column, grad, old };
        let mut new = K::call(rule, apply);
        new.weight = guards.within(new.weight, HUGE);
        // Rounding to f16 stops at its largest value, and the f32 copies must stop there too.
        if config.formats.params == Format::F16
            && !self.surveys()
            && (config.formats.master || config.average || config.statistics)
        {
            new.weight = new.weight.within(config.formats.params.max_weight());
        }
        let needs_guards =
            matches!(guards, Guards::Watching(sum) if !sum.simd_lt(HARMLESS).all_true());
        Outcome { new, scaled_grad, needs_guards }
    }

    #[cfg_attr(optimized, inline(always))]
    fn store_state<const SLOT: usize>(
        &mut self,
        values: f32x16<S>,
        draw: Draw<S>,
        moves: Option<mask32x16<S>>,
    ) {
        if let Some(Coding::Float(format)) = self.coding::<SLOT>() {
            let (order, array) =
                (Self::known(self.given).order, &mut self.tile.arrays[Array::State(SLOT)]);
            self.vector.store(format, order, array, values, Some(draw.upper()), moves);
        }
    }

    /// Moves on to the next vector. The average changes in `live` lanes, the rest in `moves`.
    #[cfg_attr(optimized, inline(always))]
    pub fn store(
        &mut self,
        new: Values<f32x16<S>>,
        live: Option<mask32x16<S>>,
        moves: Option<mask32x16<S>>,
    ) {
        let (Task { config, numbers, order, .. }, vector, draw) =
            (Self::known(self.given), self.vector, self.noise.draw());
        self.store_state::<0>(new.state[0], draw, moves);
        self.store_state::<1>(new.state[1], draw, moves);
        self.store_state::<2>(new.state[2], draw, moves);
        if self.coding::<0>() == Some(Coding::Codes) {
            let second = (self.coding::<1>() == Some(Coding::Codes)).then_some(new.state[1]);
            let coder = self.tile.coder.as_mut().expect("8-bit state has a coder");
            coder.put(order, vector.index, new.state[0], second, draw);
        }
        let noise = config.formats.stochastic.then_some(draw.upper());
        vector.store(
            config.formats.params,
            order,
            self.tile.arrays[Array::Weights],
            new.weight,
            noise,
            moves,
        );
        if config.formats.master {
            vector.store_wide(self.tile.arrays[Array::Master], new.weight, moves);
        }
        if config.average {
            let noise =
                self.tile.noise(vector.simd, order, numbers.average_key, vector.index).draw();
            let average = &mut self.tile.arrays[Array::Average];
            let moved =
                next_average(vector.wide(average), new.weight, numbers.average_share, noise.bits());
            vector.store_wide(average, moved, live);
        }
        self.vector.index += 1;
    }
}

impl Tile<'_> {
    /// The noise from the vector number `index` on.
    #[cfg_attr(optimized, inline(always))]
    pub fn noise<S: Simd>(&self, simd: S, order: Order, key: u32, index: usize) -> Noise<S> {
        Noise::new(key, order.elements(simd) + (self.position + index * LANES) as u32)
    }
}

#[cfg_attr(optimized, inline(always))]
fn flush<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    x.only_if_less(x.constant(f32::MIN_POSITIVE.into()), x.magnitude())
}
