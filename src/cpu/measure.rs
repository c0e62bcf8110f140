//! Sums the squares of a job's gradients. Twin: `shaders/measure.wgsl`.

use std::ops::Range;

use super::job::Job;
use super::store::cast;
use super::sweep::vectorised;
use crate::control::Totals;
use crate::formats::{Half, by_format};
use crate::layout::Array;
use crate::{Float, Format};

/// Separate sums, enough to hide the latency of an addition.
const LANES: usize = 32;

pub(super) fn totals<T: Float>(format: Format, job: &Job, runs: &[Range<usize>]) -> Totals {
    let grads = &*job.view[Array::Grads];
    let runs = runs.iter().cloned();
    by_format!(
        format,
        Codec => runs.map(|run| run_totals(&cast(grads)[run], |stored| T::from(Codec::widen(stored)))).sum(),
        _ => runs.map(|run| run_totals(&cast(grads)[run], |grad: T| grad)).sum()
    )
}

fn run_totals<E: Copy, T: Float>(grads: &[E], widen: impl Fn(E) -> T) -> Totals {
    let squares = sum_squares(grads, &widen);
    if squares.is_finite() {
        return Totals { squares, non_finite: 0 };
    }
    // Rare: either a gradient is not finite, or the squares need the range of f64.
    let one = |grad: f64| match grad.is_finite() {
        true => Totals { squares: grad * grad, non_finite: 0 },
        false => Totals { squares: 0.0, non_finite: 1 },
    };
    grads.iter().map(|&grad| one(widen(grad).into())).sum()
}

vectorised! {
    fn sum_squares<E: Copy, T: Float, W: Fn(E) -> T>(grads: &[E], widen: &W) -> f64 {
        let mut sums = [T::of(0.0); LANES];
        let (whole, rest) = grads.as_chunks::<LANES>();
        for grads in whole {
            for lane in 0..LANES {
                let grad = widen(grads[lane]);
                sums[lane] = sums[lane] + grad * grad;
            }
        }
        for (sum, &grad) in sums.iter_mut().zip(rest) {
            *sum = *sum + widen(grad) * widen(grad);
        }
        let mut width = LANES;
        while width > 1 {
            width /= 2;
            for lane in 0..width {
                sums[lane] = sums[lane] + sums[lane + width];
            }
        }
        sums[0].into()
    }
}
