//! The loops that take a tile through a [`Pass`]: a hasty one without guards, and a careful one
//! for what that leaves.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, mask32x16, u32x16};

use super::mode::{ANY, COMMON, Mode, has_common_loops};
use super::pass::{Pass, Tile};
use super::task::Task;
use crate::math::simd::{LANES, Order};
use crate::rules::declaration::{ForKernel, Kernel};

/// How many of its vectors ahead the careful loop fetches.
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

type Hasty = fn(Level, &Task<f32>, &Mode, &mut Tile, Range<usize>) -> usize;
type Careful = fn(Level, &Task<f32>, &Mode, &mut Tile, &[Live]) -> u64;

/// One rule's loops.
#[derive(Clone, Copy)]
pub(super) struct Sweeps {
    /// Takes whole vectors, and stops at the first that needs guards. Returns where it stopped.
    pub hasty: Hasty,
    /// Returns how many gradients were not finite.
    pub careful: Careful,
}

/// Picks the loops for a place in [`COMMON`], or for [`ANY`] mode.
pub(super) struct Pick(pub usize);

impl ForKernel for Pick {
    type Output = Sweeps;

    fn call<K: Kernel>(self) -> Sweeps {
        let by_place: [Hasty; COMMON.len() + 1] = [
            hasty::<K, 0>,
            hasty::<K, 1>,
            hasty::<K, 2>,
            hasty::<K, 3>,
            hasty::<K, 4>,
            hasty::<K, 5>,
            hasty::<K, 6>,
            hasty::<K, 7>,
            hasty::<K, ANY>,
        ];
        Sweeps { hasty: by_place[self.0], careful: careful::<K> }
    }
}

fn hasty<K: Kernel, const PLACE: usize>(
    level: Level,
    task: &Task<f32>,
    mode: &Mode,
    tile: &mut Tile,
    vectors: Range<usize>,
) -> usize {
    dispatch!(level, simd => hasty_on::<_, K, PLACE>(simd, task, mode, tile, vectors))
}

#[inline(always)]
fn hasty_on<S: Simd, K: Kernel, const PLACE: usize>(
    simd: S,
    task: &Task<f32>,
    mode: &Mode,
    tile: &mut Tile,
    vectors: Range<usize>,
) -> usize {
    if const { PLACE != ANY && !has_common_loops(S::f32s::LEN) } {
        unreachable!("no mode is common on this instruction set");
    }
    let mut pass = Pass::<S, K, PLACE, false>::new(simd, task, mode, tile, vectors.start);
    pass.check_bounds(vectors.end);
    while pass.index() < vectors.end {
        let (grad, old) = pass.load();
        let new = pass.apply(grad, old);
        if !pass.is_calm(grad, new) {
            break;
        }
        pass.store(new, None, None);
    }
    pass.index()
}

fn careful<K: Kernel>(
    level: Level,
    task: &Task<f32>,
    mode: &Mode,
    tile: &mut Tile,
    vectors: &[Live],
) -> u64 {
    dispatch!(level, simd => {
        let mut pass = Pass::<_, K, ANY, true>::new(simd, task, mode, tile, 0);
        let mut non_finite = 0;
        for (position, vector) in vectors.iter().enumerate() {
            let upcoming = vectors.get(position + LISTED_AHEAD).unwrap_or(vector);
            pass.seek(vector.index as usize, (upcoming.index - vector.index) as usize);
            let (grad, old) = pass.load();
            let mut new = pass.apply(grad, old);
            let live = vector.lanes(simd, mode.order);
            non_finite += u64::from((live & !grad.is_finite()).to_bitmask().count_ones());
            let moves = live & grad.is_finite() & old.weight.is_finite();
            // The average and 8-bit blocks take these in from lanes that do not move, too.
            new.weight = moves.select(new.weight, old.weight);
            new.first = moves.select(new.first, old.first);
            new.second = moves.select(new.second, old.second);
            pass.store(new, Some(live), Some(moves));
        }
        non_finite
    })
}
