//! The loops that take a tile through a [`Cursor`]: a fast one whose guards only watch, and a
//! guarded one for the vectors that it leaves.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16, mask32x16, u32x16};

use super::cursor::{Cursor, Outcome, Task, Tile};
use super::kernels::{AnyKernel, Kernels};
use super::specialty::{ALL_F32, Choice, GENERAL, SPECIALTIES};
use crate::math::number::Number;
use crate::math::simd::{LANES, Order};
use crate::rules::declaration::{ForKernel, Kernel};
use crate::rules::norms::NORMABLE;

/// How many of its vectors ahead the guarded loop fetches.
const LISTED_AHEAD: usize = 8;

/// A vector of the tile, with a bit for each element that takes the step.
#[derive(Clone, Copy)]
pub(super) struct Live {
    pub index: u32,
    elements: u32,
}

impl Live {
    pub fn first(index: usize, count: usize) -> Self {
        Self { index: index as u32, elements: (1 << count.min(LANES)) - 1 }
    }

    #[inline(always)]
    pub fn lanes<S: Simd>(self, simd: S, order: Order) -> mask32x16<S> {
        let bits = u32x16::splat(simd, 1) << order.elements(simd);
        (bits & self.elements).simd_eq(bits)
    }

    pub fn list(runs: &[Range<usize>], vectors: &mut Vec<Self>) {
        vectors.clear();
        for run in runs {
            for index in run.start / LANES..run.end.div_ceil(LANES) {
                let [before, to_end] = [run.start, run.end]
                    .map(|edge| Self::first(index, edge.saturating_sub(index * LANES)));
                let elements = to_end.elements & !before.elements;
                match vectors.last_mut() {
                    Some(last) if last.index == before.index => last.elements |= elements,
                    _ => vectors.push(Self { elements, ..before }),
                }
            }
        }
    }
}

/// What the loops count on their way.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Tally {
    /// Gradients that were infinite or NaN.
    pub non_finite: u64,
    /// With statistics on: the sums of the squares of gradients, of new weights and of changes.
    /// In a survey, the first two are those of the weights and of the direction.
    pub squares: [f64; 3],
}

impl std::ops::Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let squares = std::array::from_fn(|index| self.squares[index] + other.squares[index]);
        Self { non_finite: self.non_finite + other.non_finite, squares }
    }
}

/// [`Tally::squares`], lane by lane.
struct Squares<S: Simd>([f32x16<S>; 3]);

impl<S: Simd> Squares<S> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        Self([f32x16::splat(simd, 0.0); 3])
    }

    #[inline(always)]
    fn note(&mut self, grad: f32x16<S>, weight: f32x16<S>, change: f32x16<S>) {
        let [grads, weights, changes] = self.0;
        self.0 = [
            grad.mul_add(grad, grads),
            weight.mul_add(weight, weights),
            change.mul_add(change, changes),
        ];
    }

    #[inline(always)]
    fn note_survey(&mut self, weight: f32x16<S>, direction: f32x16<S>) {
        let limit = NORMABLE as f32;
        let (weight, direction) = (weight.within(limit), direction.within(limit));
        self.0[0] = weight.mul_add(weight, self.0[0]);
        self.0[1] = direction.mul_add(direction, self.0[1]);
    }

    #[inline(always)]
    fn add_to(self, tally: &mut Tally) {
        for (total, lanes) in tally.squares.iter_mut().zip(self.0) {
            *total += f64::from(lanes.reduce_sum());
        }
    }
}

type Fast = fn(Level, &Task, &mut Tile, Range<usize>, &mut Tally) -> usize;
type Guarded = fn(Level, &Task, &mut Tile, &[Live], &mut Tally);

/// One rule's loops.
#[derive(Clone, Copy)]
pub(super) struct Loops {
    /// Takes whole vectors, and stops at the first that needs guards. Returns where it stopped.
    pub fast: Fast,
    pub guarded: Guarded,
}

impl Loops {
    fn of<K: Kernels>(specialty: usize) -> Self {
        let by_specialty: [Fast; SPECIALTIES.len()] = [
            fast::<K, 0>,
            fast::<K, 1>,
            fast::<K, 2>,
            fast::<K, 3>,
            fast::<K, 4>,
            fast::<K, 5>,
            fast::<K, 6>,
            fast::<K, 7>,
            fast::<K, 8>,
        ];
        Self { fast: by_specialty[specialty], guarded: guarded::<K> }
    }
}

impl ForKernel for Choice {
    type Output = Loops;

    fn call<K: Kernel>(self) -> Loops {
        if const { K::HAS_OWN_LOOPS } && self.is_own {
            return Loops::of::<K>(self.specialty);
        }
        let shared = Loops::of::<AnyKernel>(self.specialty);
        if self.specialty == ALL_F32 {
            Loops { fast: fast::<K, ALL_F32>, ..shared }
        } else {
            shared
        }
    }
}

/// Whether a copy of the loops is left out of the build.
const fn is_missing<S: Simd, K: Kernels>(specialty: usize) -> bool {
    let is_own = K::ONLY.is_some();
    !Choice { specialty, is_own }.exists(S::f32s::LEN) || (specialty == ALL_F32 && !is_own)
}

fn fast<K: Kernels, const SPECIALTY: usize>(
    level: Level,
    task: &Task,
    tile: &mut Tile,
    vectors: Range<usize>,
    tally: &mut Tally,
) -> usize {
    dispatch!(level, simd => fast_on::<_, K, SPECIALTY>(simd, task, tile, vectors, tally))
}

#[inline(always)]
fn fast_on<S: Simd, K: Kernels, const SPECIALTY: usize>(
    simd: S,
    task: &Task,
    tile: &mut Tile,
    vectors: Range<usize>,
    tally: &mut Tally,
) -> usize {
    if const { is_missing::<S, K>(SPECIALTY) } {
        unreachable!("no tensor is given this copy of the loop");
    }
    let mut cursor = Cursor::<S, K, SPECIALTY, false>::new(simd, task, tile, vectors.start);
    let (statistics, mut squares) = (task.config.statistics, Squares::new(simd));
    cursor.check_bounds(vectors.end);
    while cursor.index() < vectors.end {
        let (grad, old) = cursor.load();
        let Outcome { new, scaled_grad, needs_guards } = cursor.apply(grad, old);
        if needs_guards {
            break;
        }
        if cursor.surveys() {
            squares.note_survey(old.weight, new.weight);
            cursor.skip();
            continue;
        }
        if statistics {
            squares.note(scaled_grad, new.weight, new.weight - old.weight);
        }
        cursor.store(new, None, None);
    }
    if statistics {
        squares.add_to(tally);
    }
    cursor.index()
}

fn guarded<K: Kernels>(
    level: Level,
    task: &Task,
    tile: &mut Tile,
    vectors: &[Live],
    tally: &mut Tally,
) {
    dispatch!(level, simd => guarded_on::<_, K>(simd, task, tile, vectors, tally));
}

#[inline(always)]
fn guarded_on<S: Simd, K: Kernels>(
    simd: S,
    task: &Task,
    tile: &mut Tile,
    vectors: &[Live],
    tally: &mut Tally,
) {
    if const { is_missing::<S, K>(GENERAL) } {
        unreachable!("this instruction set has only the shared loops");
    }
    let mut cursor = Cursor::<_, K, GENERAL, true>::new(simd, task, tile, 0);
    let (mut squares, zero) = (Squares::new(simd), f32x16::splat(simd, 0.0));
    for (position, vector) in vectors.iter().enumerate() {
        let upcoming = vectors.get(position + LISTED_AHEAD).unwrap_or(vector);
        cursor.seek(vector.index as usize, (upcoming.index - vector.index) as usize);
        let (grad, old) = cursor.load();
        let Outcome { mut new, scaled_grad, .. } = cursor.apply(grad, old);
        let live = vector.lanes(simd, task.order);
        tally.non_finite += u64::from((live & !grad.is_finite()).to_bitmask().count_ones());
        let moves = live & grad.is_finite() & old.weight.is_finite();
        if cursor.surveys() {
            squares.note_survey(moves.select(old.weight, zero), moves.select(new.weight, zero));
            continue;
        }
        if task.config.statistics {
            squares.note(
                moves.select(scaled_grad, zero),
                moves.select(new.weight, zero),
                moves.select(new.weight - old.weight, zero),
            );
        }
        // The average and 8-bit blocks take these in from lanes that do not move, too.
        new.weight = moves.select(new.weight, old.weight);
        new.state[0] = moves.select(new.state[0], old.state[0]);
        new.state[1] = moves.select(new.state[1], old.state[1]);
        cursor.store(new, Some(live), Some(moves));
    }
    if task.config.statistics {
        squares.add_to(tally);
    }
}
