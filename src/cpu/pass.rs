//! One vector's step: load, widen, apply the rule, round once, store. Twin: `shaders/update.wgsl`.

use std::marker::PhantomData;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, mask32x16};

use super::mode::{ANY, COMMON, Mode};
use super::task::{Particulars, Task};
use super::vector::Vector;
use crate::formats::blocks::Coder;
use crate::formats::format::{Format, StateFormat};
use crate::formats::weights::next_average;
use crate::math::noise::Noise;
use crate::math::simd::{LANES, Order};
use crate::model::layout::{Array, PerArray};
use crate::rules::declaration::{Kernel, Values};

/// Results whose squares add up to less need no guard. It is under the least that a gradient past
/// `SQUARABLE` adds to a second moment, which is 1.1e20 at the largest β2.
const CALM: f32 = 1e20;

/// The elements to update, in arrays that start with the first of them.
pub(super) struct Tile<'a> {
    /// They may go on past the tile.
    pub arrays: PerArray<&'a mut [u8]>,
    pub particulars: Particulars<'a>,
    /// The first element's position in the tensor.
    pub position: usize,
    /// How many vectors ahead to fetch.
    pub ahead: usize,
    /// Only for 8-bit state.
    pub coder: Option<&'a mut Coder>,
}

impl Tile<'_> {
    #[cfg_attr(optimized, inline(always))]
    fn noise<S: Simd>(&self, simd: S, order: Order, index: usize) -> Noise<S> {
        let first = (self.position + index * LANES) as u32;
        Noise::new(self.particulars.noise_key, order.elements(simd) + first)
    }
}

/// Moves along a tile. If `PLACE` is one in [`COMMON`], every branch on the mode is compiled away.
pub(super) struct Pass<'a, S: Simd, K, const PLACE: usize, const CAREFUL: bool> {
    task: Task<f32>,
    mode: Mode,
    tile: Tile<'a>,
    vector: Vector<S, CAREFUL>,
    noise: Noise<S>,
    kernel: PhantomData<K>,
}

impl<'a, S: Simd, K: Kernel, const PLACE: usize, const CAREFUL: bool>
    Pass<'a, S, K, PLACE, CAREFUL>
{
    const HAS_SECOND: bool = K::STATE[1].is_some();

    /// Takes copies, or every store might have changed the originals.
    #[cfg_attr(optimized, inline(always))]
    pub fn new(simd: S, task: &Task<f32>, mode: &Mode, tile: &'a mut Tile, index: usize) -> Self {
        let noise = tile.noise(simd, Self::fixed(*mode).order, index);
        let vector = Vector { simd, index, ahead: tile.ahead };
        let PerArray([weights, grads, first, second, third, master, average, _]) = &mut tile.arrays;
        let arrays =
            PerArray([&mut **weights, grads, first, second, third, master, average, &mut []]);
        let tile = Tile { arrays, coder: tile.coder.as_deref_mut(), ..*tile };
        Self { task: *task, mode: *mode, tile, vector, noise, kernel: PhantomData }
    }

    #[cfg_attr(optimized, inline(always))]
    fn fixed(mode: Mode) -> Mode {
        match PLACE {
            // Only common modes have another order, and only the careful pass shares their tiles.
            ANY => Mode { order: if CAREFUL { mode.order } else { Order::Plain }, ..mode },
            // This is evaluated for `ANY` too.
            _ => const { COMMON[PLACE % ANY] },
        }
    }

    #[cfg_attr(optimized, inline(always))]
    fn has_first(&self) -> bool {
        K::STATE[0].is_some() && (!K::OPTIONAL_FIRST || self.task.step.has_first)
    }

    #[cfg_attr(optimized, inline(always))]
    fn has_third(&self) -> bool {
        K::STATE[2].is_some() && Self::fixed(self.mode).has_third
    }

    #[cfg_attr(optimized, inline(always))]
    pub fn index(&self) -> usize {
        self.vector.index
    }

    #[cfg_attr(optimized, inline(always))]
    pub fn seek(&mut self, index: usize, ahead: usize) {
        let mode = Self::fixed(self.mode);
        self.vector = Vector { index, ahead, ..self.vector };
        if mode.stochastic || mode.state != StateFormat::F32 {
            self.noise = self.tile.noise(self.vector.simd, mode.order, index);
        }
    }

    /// Once for all vectors up to `end`, which lets the compiler drop the loop's checks.
    #[cfg_attr(optimized, inline(always))]
    pub fn check_bounds(&self, end: usize) {
        let sizes = Self::fixed(self.mode).sizes();
        let holds = |array| end <= self.tile.arrays[array].len() / (LANES * sizes[array]);
        assert!(holds(Array::Weights) && holds(Array::Grads));
        assert!(!self.has_first() || holds(Array::First));
        assert!(!Self::HAS_SECOND || holds(Array::Second));
    }

    /// The gradients, and the old values.
    #[cfg_attr(optimized, inline(always))]
    pub fn load(&self) -> (f32x16<S>, Values<f32x16<S>>) {
        let (mode, vector) = (Self::fixed(self.mode), self.vector);
        let PerArray([weights, grads, first, second, third, master, ..]) = &self.tile.arrays;
        let zero = f32x16::splat(vector.simd, 0.0);
        let grad = vector.load(mode.grads, mode.order, grads);
        let master = mode.master.then_some(&**master);
        let weight = vector.load_weights(mode.params, mode.order, weights, master);
        let mut old = Values { weight, first: zero, second: zero, third: zero };
        if let Some(format) = mode.state.elementwise() {
            if self.has_first() {
                old.first = vector.load(format, mode.order, first);
            }
            if Self::HAS_SECOND {
                old.second = vector.load(format, mode.order, second);
            }
        } else {
            let coder = self.tile.coder.as_ref().expect("8-bit state has a coder");
            let roots = if Self::HAS_SECOND { Some(vector.codes(second)) } else { None };
            let (first, second) =
                coder.get(mode.order, K::SIGNED_CODE, vector.index, vector.codes(first), roots);
            (old.first, old.second) = (first, if Self::HAS_SECOND { second } else { zero });
        }
        if self.has_third() {
            old.third = vector.wide(third);
        }
        (grad, old)
    }

    #[cfg_attr(optimized, inline(always))]
    pub fn apply(&self, grad: f32x16<S>, old: Values<f32x16<S>>) -> Values<f32x16<S>> {
        let (mode, mut task) = (Self::fixed(self.mode), self.task);
        (task.clips, task.flushes) = (mode.clips, mode.flushes);
        (task.step.has_first, task.step.has_third) = (self.has_first(), self.has_third());
        task.step.guards = Vector::<S, CAREFUL>::GUARDS;
        let mut lr = f32x16::splat(grad.simd, task.lr);
        if mode.column_rates {
            let rates = self.tile.particulars.column_rates;
            let column = (self.tile.position + self.index() * LANES) % (rates.len() - LANES);
            lr *= f32x16::from_slice(grad.simd, &rates[column..column + LANES]);
        }
        task.apply::<K, _>(lr, grad, old)
    }

    /// Whether values that were computed without guards are right.
    #[cfg_attr(optimized, inline(always))]
    pub fn is_calm(&self, grad: f32x16<S>, new: Values<f32x16<S>>) -> bool {
        // Adding -0 compiles to nothing.
        let mut size = if Self::HAS_SECOND { new.second } else { f32x16::splat(grad.simd, -0.0) };
        if self.has_first() {
            size = new.first.mul_add(new.first, size);
        }
        if self.has_third() {
            size = new.third.mul_add(new.third, size);
        }
        if Self::fixed(self.mode).clips {
            // Clipping hides a gradient that is not finite.
            size = grad.mul_add(0.0, size);
        }
        // An f16 weight has a lower limit than any other value, and its master copy has too.
        let is_f16 = Self::fixed(self.mode).params == Format::F16;
        let weight = if is_f16 { new.weight * (CALM.sqrt() / 65000.0) } else { new.weight };
        // The weights come last, since they are ready last.
        let ((low, high), (low_weights, high_weights)) = (size.split(), weight.split());
        let size = low_weights.mul_add(low_weights, low + high);
        high_weights.mul_add(high_weights, size).simd_lt(CALM).all_true()
    }

    /// Moves on to the next vector. The average changes in `live` lanes, the rest in `moves`.
    #[cfg_attr(optimized, inline(always))]
    pub fn store(
        &mut self,
        new: Values<f32x16<S>>,
        live: Option<mask32x16<S>>,
        moves: Option<mask32x16<S>>,
    ) {
        let (mode, vector, draw) = (Self::fixed(self.mode), self.vector, self.noise.draw());
        let (has_first, has_third, noise) =
            (self.has_first(), self.has_third(), Some(draw.upper()));
        let PerArray([weights, _, first, second, third, master, average, _]) =
            &mut self.tile.arrays;
        if let Some(format) = mode.state.elementwise() {
            if has_first {
                vector.store(format, mode.order, first, new.first, noise, moves);
            }
            if Self::HAS_SECOND {
                vector.store(format, mode.order, second, new.second, noise, moves);
            }
        } else {
            let coder = self.tile.coder.as_mut().expect("8-bit state has a coder");
            coder.put(
                mode.order,
                vector.index,
                new.first,
                Self::HAS_SECOND.then_some(new.second),
                draw,
            );
        }
        if has_third {
            vector.store_wide(third, new.third, moves);
        }
        let noise = if mode.stochastic { noise } else { None };
        vector.store(mode.params, mode.order, weights, new.weight, noise, moves);
        if mode.master {
            vector.store_wide(master, new.weight, moves);
        }
        if mode.average {
            let (old, share) = (vector.wide(average), self.task.average_share);
            let first = (self.tile.position + vector.index * LANES) as u32;
            let elements = mode.order.elements(vector.simd) + first;
            let noise = Noise::new(self.tile.particulars.average_key, elements).draw();
            let moved = next_average(old, new.weight, share, noise.bits());
            vector.store_wide(average, moved, live);
        }
        self.vector.index += 1;
    }
}
