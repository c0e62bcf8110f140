//! Moves the moments of rows and columns on, and gives each element its estimate. Twin:
//! `shaders/pool/`.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16};
use rayon::prelude::*;

use super::job::Job;
use super::numbers::Numbers;
use super::prefetch::FAR_AHEAD;
use super::vector::Vector;
use crate::formats::format::Format;
use crate::math::guards::HARMLESS;
use crate::math::number::{HUGE, Number, SQUARABLE, blend};
use crate::math::simd::{LANES, Order, read_padded};
use crate::model::layout::Array;
use crate::rules::pool::{FLOOR, PENALTY, Pool, SHARE};
use crate::step::config::Formats;

/// A thread takes a *band* of whole rows with about this many elements. The cut does not depend on
/// the thread count, so neither do the sums.
const BAND: usize = 1 << 18;
/// A band's sums of columns are in f32, so more rows than this would cost digits.
const BAND_ROWS: usize = 128;
/// The same for the vectors in a part of a row's sum.
const SUMMANDS: usize = 128;

/// A tensor's moments, as they are for this step.
pub(super) struct Pooled<'a> {
    pool: Pool,
    rows: &'a [f32],
    columns: &'a [f32],
    /// For each matrix of a factored pool.
    divisors: Vec<f32>,
}

impl Pooled<'_> {
    /// Writes the estimates of `elements`, and may spoil a vector's worth after them.
    pub fn estimate(&self, level: Level, elements: Range<usize>, estimates: &mut [f32]) {
        dispatch!(level, simd => for Stretch { row, matrix, column, start, len } in stretches(self.pool, elements) {
            let vectors = estimates[start..][..len.next_multiple_of(LANES)].as_chunks_mut().0;
            if !self.pool.is_factored {
                vectors.fill([self.rows[row]; LANES]);
                continue;
            }
            let factor = self.rows[row] / self.divisors[matrix];
            let moments = &self.columns[matrix * self.pool.columns + column..];
            let (whole, rest) = moments.as_chunks();
            for (vector, &moments) in vectors.iter_mut().zip(whole) {
                *vector = product(simd, factor, moments);
            }
            if let Some(last) = vectors.get_mut(whole.len()) {
                *last = product(simd, factor, read_padded(bytemuck::cast_slice(rest)));
            }
        });
    }
}

#[inline(always)]
fn product<S: Simd>(simd: S, row_factor: f32, column_moments: [f32; LANES]) -> [f32; LANES] {
    let product = f32x16::load_array(simd, column_moments).times(row_factor);
    product.at_most(product.constant(HUGE)).to_array()
}

/// Some neighbours within one row.
struct Stretch {
    /// Counted through all matrices.
    row: usize,
    matrix: usize,
    column: usize,
    /// Counted from the first of the elements that were cut up.
    start: usize,
    len: usize,
}

/// Cuts `elements` at the ends of rows, and wherever a lane would have too much to add up.
#[inline(always)]
fn stretches(pool: Pool, elements: Range<usize>) -> impl Iterator<Item = Stretch> {
    let (mut row, mut column) = (elements.start / pool.columns, elements.start % pool.columns);
    let (mut matrix, mut start) = (row / pool.rows, 0);
    std::iter::from_fn(move || {
        let len = (elements.len() - start).min(pool.columns - column).min(SUMMANDS * LANES);
        let stretch = Stretch { row, matrix, column, start, len };
        (start, column) = (start + len, column + len);
        if column == pool.columns {
            (row, column) = (row + 1, 0);
            matrix += usize::from(row == (matrix + 1) * pool.rows);
        }
        (len > 0).then_some(stretch)
    })
}

/// What some whole rows add to the means of their squared gradients.
struct Band {
    first_row: usize,
    rows: Vec<f64>,
    /// For each matrix that they touch, with room for a ragged last vector.
    columns: Vec<f32>,
}

/// Reads one tensor's gradients as its rule will see them.
pub(super) struct Pooler<'a, 'job> {
    pub level: Level,
    pub pool: Pool,
    pub formats: Formats,
    pub numbers: Numbers<'a>,
    /// All of the tensor's, in order.
    pub jobs: &'a [&'a Job<'job>],
}

impl Pooler<'_, '_> {
    pub fn advance<'a>(&self, rows: &'a mut [f32], columns: &'a mut [f32]) -> Pooled<'a> {
        let (pool, step) = (self.pool, self.numbers.step);
        let most = if pool.is_factored { BAND_ROWS } else { usize::MAX };
        let band = (BAND / pool.columns).clamp(1, most);
        let advance =
            |(index, moments): (usize, &mut [f32])| self.advance_rows(index * band, moments);
        let bands: Vec<_> = match rows.len() <= band {
            true => vec![advance((0, &mut *rows))],
            false => rows.par_chunks_mut(band).enumerate().map(advance).collect(),
        };
        let mut divisors = Vec::new();
        if pool.is_factored {
            let mut means = vec![0.0; columns.len()];
            for (first_row, parts) in (0..).step_by(band).zip(bands) {
                let means = means[first_row / pool.rows * pool.columns..].iter_mut();
                means.zip(parts).for_each(|(mean, part)| *mean += f64::from(part));
            }
            for (moment, mean) in columns.iter_mut().zip(means) {
                *moment = blend(*moment, mean as f32, step.scalars[SHARE]);
            }
            let floor = step.options[FLOOR].max(f32::MIN_POSITIVE);
            let sum =
                |moments: &[f32]| moments.iter().map(|&moment| f64::from(moment)).sum::<f64>();
            let means = rows.chunks(pool.rows).map(|of| (sum(of) / pool.rows as f64) as f32);
            divisors.extend(means.map(|mean| mean.max(floor)));
        }
        Pooled { pool, rows, columns, divisors }
    }

    /// Moves the `moments` of the visible rows on, from row `first`. Returns the band's part of the
    /// means of the columns, in each matrix that it touches.
    fn advance_rows(&self, first_row: usize, moments: &mut [f32]) -> Vec<f32> {
        let Self { pool, formats, numbers, .. } = *self;
        let matrices = (first_row + moments.len()).div_ceil(pool.rows) - first_row / pool.rows;
        let columns = if pool.is_factored { matrices * pool.columns + LANES } else { 0 };
        let empty =
            || Band { first_row, rows: vec![0.0; moments.len()], columns: vec![0.0; columns] };
        let is_plain = numbers.grad_prescale == 1.0
            && numbers.grad_limit == HUGE as f32
            && numbers.step.options[PENALTY] == 0.0;
        let plain = is_plain.then(|| {
            let mut band = empty();
            dispatch!(self.level, simd => match formats.grads {
                Format::F32 => self.sum::<_, false>(simd, Format::F32, &mut band),
                format => self.sum::<_, false>(simd, format, &mut band),
            });
            band
        });
        // A gradient that is large or not finite shows in its row's mean.
        let limit = f64::from(HARMLESS) / pool.columns as f64;
        let band =
            plain.filter(|band| band.rows.iter().fold(true, |all, &mean| all & (mean < limit)));
        let band = band.unwrap_or_else(|| {
            let mut band = empty();
            dispatch!(self.level, simd => self.sum::<_, true>(simd, formats.grads, &mut band));
            band
        });
        let (mask, share) = (self.jobs[0].part.mask, numbers.step.scalars[SHARE]);
        for (row, (moment, mean)) in (first_row..).zip(moments.iter_mut().zip(band.rows)) {
            let is_visible = mask.is_none_or(|mask| mask[row] != 0);
            *moment = if is_visible { blend(*moment, mean as f32, share) } else { *moment };
        }
        band.columns
    }

    /// Without guards, it only scales the gradients. Each square is weighted before it is added,
    /// since a plain sum could overflow.
    #[inline(always)]
    fn sum<S: Simd, const GUARDED: bool>(&self, simd: S, format: Format, band: &mut Band) {
        let Self { pool, formats, numbers, .. } = *self;
        let [begin, end] = [0, band.rows.len()].map(|row| (band.first_row + row) * pool.columns);
        let [in_column, in_row] = [pool.rows, pool.columns].map(|len| (len as f32).recip());
        let (first_matrix, zero) = (band.first_row / pool.rows, f32x16::splat(simd, 0.0));
        let jobs = &self.jobs[self.jobs.partition_point(|job| job.start + job.len <= begin)..];
        for job in jobs.iter().take_while(|job| job.start < end) {
            let elements = begin.max(job.start)..end.min(job.start + job.len);
            let (skipped, mask) = (elements.start - job.start, job.part.mask);
            for Stretch { row, matrix, column, start, len } in stretches(pool, elements) {
                if mask.is_some_and(|mask| mask[row] == 0) {
                    continue;
                }
                let from = |array, size| {
                    job.arrays[array].get((skipped + start) * size..).unwrap_or_default()
                };
                let (grads, mut sum) = (from(Array::Grads, format.size()), zero);
                let means = band.columns.get_mut((matrix - first_matrix) * pool.columns + column..);
                let means = means.unwrap_or_default().as_chunks_mut().0;
                for index in 0..len.div_ceil(LANES) {
                    let vector = Vector::<S, true> { simd, index, ahead: 2 * FAR_AHEAD };
                    let raw = vector.load(format, Order::Plain, grads);
                    let mut grad = raw.times(numbers.grad_scale);
                    if GUARDED {
                        let (penalty, mut counts) =
                            (numbers.step.options[PENALTY], raw.is_finite());
                        grad = raw
                            .times(numbers.grad_prescale)
                            .times(numbers.grad_scale)
                            .within(numbers.grad_limit);
                        if penalty != 0.0 {
                            let weights = from(Array::Weights, formats.params.size());
                            let master = formats.master.then_some(from(Array::Master, 4));
                            let weight =
                                vector.load_weights(formats.params, Order::Plain, weights, master);
                            (grad, counts) =
                                (grad.add_scaled(weight, penalty), counts & weight.is_finite());
                        }
                        grad = counts.select(grad.within(SQUARABLE as f32), zero);
                    }
                    let left = len - index * LANES;
                    if left < LANES {
                        grad = Order::Plain.elements(simd).simd_lt(left as u32).select(grad, zero);
                    }
                    sum = sum.add_scaled(grad * grad, in_row);
                    if let Some(means) = means.get_mut(index) {
                        *means = f32x16::load_array(simd, *means)
                            .add_scaled(grad * grad, in_column)
                            .to_array();
                    }
                }
                band.rows[row - band.first_row] += f64::from(sum.reduce_sum());
            }
        }
    }
}
