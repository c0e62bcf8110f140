//! Carries out the iteration's matrix products with faer.

use faer::linalg::matmul::matmul;
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::{Accum, MatMut, MatRef, Par};

use crate::rules::iteration::{Product, SLOTS, Stored};

/// Targets with a longer side are halved, so that idle threads can take a half. The cut does not
/// depend on the thread count, so neither does the result.
const LONGEST_SIDE: usize = 768;
/// Up to this side, computing all of a symmetric target is quicker than mirroring half of it.
const LONGEST_UNMIRRORED: usize = 96;
/// Mirroring goes by squares of this side, whose rows and columns both stay in the cache.
const MIRRORED_SIDE: usize = 16;

pub(super) fn multiply(product: &Product, slots: &mut [&mut [f32]; SLOTS]) {
    let Stored { slot, rows, columns } = product.target;
    let memory = std::mem::take(&mut slots[slot]);
    let values = &mut memory[..rows * columns];
    let [left, right] = product.factors.map(|(Stored { slot, rows, columns }, transposed)| {
        let factor = MatRef::from_row_major_slice(&slots[slot][..rows * columns], rows, columns);
        if transposed { factor.transpose() } else { factor }
    });
    let target = MatMut::from_row_major_slice_mut(values, rows, columns);
    if product.symmetric && rows > LONGEST_UNMIRRORED {
        lower_triangle(target, left, right, product.scale);
        mirror(values, rows);
    } else {
        rectangle(target, left, right, product.scale);
    }
    if product.left_share != 0.0 {
        for (value, left) in values.iter_mut().zip(&*slots[product.factors[0].0.slot]) {
            *value += product.left_share * left;
        }
    }
    if product.symmetric {
        values.iter_mut().step_by(rows + 1).for_each(|value| *value += product.diagonal);
    }
    slots[slot] = memory;
}

fn rectangle(target: MatMut<f32>, left: MatRef<f32>, right: MatRef<f32>, scale: f32) {
    let (rows, columns) = target.shape();
    if rows.max(columns) <= LONGEST_SIDE || rows * columns < LONGEST_SIDE * LONGEST_SIDE / 8 {
        return matmul(target, Accum::Replace, left, right, scale, Par::Seq);
    }
    if columns > rows {
        return rectangle(target.transpose_mut(), right.transpose(), left.transpose(), scale);
    }
    let ((top, bottom), halves) =
        (target.split_at_row_mut(half(rows)), left.split_at_row(half(rows)));
    rayon::join(
        || rectangle(top, halves.0, right, scale),
        || rectangle(bottom, halves.1, right, scale),
    );
}

fn lower_triangle(target: MatMut<f32>, left: MatRef<f32>, right: MatRef<f32>, scale: f32) {
    use BlockStructure::{Rectangular as Whole, TriangularLower as Lower};
    if target.nrows() <= LONGEST_SIDE {
        let replace = Accum::Replace;
        return triangular::matmul(
            target,
            Lower,
            replace,
            left,
            Whole,
            right,
            Whole,
            scale,
            Par::Seq,
        );
    }
    let middle = half(target.nrows());
    let (first, _, between, second) = target.split_at_mut(middle, middle);
    let ((top, bottom), (near, far)) = (left.split_at_row(middle), right.split_at_col(middle));
    let triangles = || {
        rayon::join(
            || lower_triangle(first, top, near, scale),
            || lower_triangle(second, bottom, far, scale),
        )
    };
    rayon::join(triangles, || rectangle(between, bottom, near, scale));
}

/// In whole cache lines.
fn half(len: usize) -> usize {
    (len / 2).next_multiple_of(16)
}

/// Copies the lower triangle into the upper one.
fn mirror(values: &mut [f32], side: usize) {
    let whole = side - side % MIRRORED_SIDE;
    for top in (0..whole).step_by(MIRRORED_SIDE) {
        for left in (0..top).step_by(MIRRORED_SIDE) {
            let square: [[f32; MIRRORED_SIDE]; MIRRORED_SIDE] = std::array::from_fn(|row| {
                *values[(top + row) * side + left..].first_chunk().expect("the square is whole")
            });
            for column in 0..MIRRORED_SIDE {
                let mirrored: [f32; MIRRORED_SIDE] = std::array::from_fn(|row| square[row][column]);
                values[(left + column) * side + top..][..MIRRORED_SIDE].copy_from_slice(&mirrored);
            }
        }
    }
    // What is left are the squares on the diagonal, and the rows below the last whole one.
    for row in 0..side {
        let first = if row < whole { row - row % MIRRORED_SIDE } else { 0 };
        (first..row).for_each(|column| values[column * side + row] = values[row * side + column]);
    }
}
