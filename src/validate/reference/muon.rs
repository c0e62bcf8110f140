//! Muon's iteration as the manual writes it, with three whole products in each step.

use crate::rules::iteration::{AdjustLr, Iteration};

/// A matrix as its rows.
type Matrix = Vec<Vec<f64>>;

fn transposed(matrix: &Matrix) -> Matrix {
    let column = |index| matrix.iter().map(|row: &Vec<f64>| row[index]).collect();
    (0..matrix[0].len()).map(column).collect()
}

/// share·addend + scale·left·right.
fn add_product(share: f64, addend: &Matrix, scale: f64, left: &Matrix, right: &Matrix) -> Matrix {
    let row = |(addend, left): (&Vec<f64>, &Vec<f64>)| {
        let mut sums: Vec<_> = addend.iter().map(|value| share * value).collect();
        for (factor, right) in left.iter().zip(right) {
            sums.iter_mut().zip(right).for_each(|(sum, value)| *sum += scale * factor * value);
        }
        sums
    };
    addend.iter().zip(left).map(row).collect()
}

/// s·X, from the elements of the matrix that the iteration starts from.
pub(super) fn direction(
    iteration: &Iteration,
    [rows, columns]: [usize; 2],
    start: Vec<f64>,
) -> Vec<f64> {
    let norm = start.iter().map(|value| value * value).sum::<f64>().sqrt();
    if norm == 0.0 {
        return start;
    }
    let normalized =
        |row: &[f64]| row.iter().map(|value| value / norm.max(iteration.eps)).collect();
    let wide = |matrix: Matrix| if rows > columns { transposed(&matrix) } else { matrix };
    let mut x = wide(start.chunks(columns).map(normalized).collect());
    let ([a, b, c], zero) = (iteration.coefficients, vec![vec![0.0; x.len()]; x.len()]);
    for _ in 0..iteration.steps {
        let gram = add_product(0.0, &zero, 1.0, &x, &transposed(&x));
        x = add_product(a, &x, 1.0, &add_product(b, &gram, c, &gram, &gram), &x);
    }
    let (rows, columns) = (rows as f64, columns as f64);
    let factor = match iteration.adjust_lr {
        AdjustLr::Original => f64::max(1.0, rows / columns).sqrt(),
        AdjustLr::MatchRmsAdamw => 0.2 * rows.max(columns).sqrt(),
    };
    wide(x).into_iter().flatten().map(|value| factor * value).collect()
}
