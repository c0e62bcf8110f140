//! Muon's Newton–Schulz iteration, as a list of matrix products that either backend carries out.
//!
//! A step multiplies X by P = a + b·A + c·A², where A = X·Xᵀ is the Gram matrix over X's shorter
//! side. That turns A into P·A·P. So a *run* of steps can stay on small square matrices, collect the
//! product Q of its P's, and touch X only at its end. All those squares are polynomials in the first
//! A. So they and their products are symmetric, and only half of each is computed.

use serde::{Deserialize, Serialize};

use crate::check;
use crate::check::Checked;

/// Q magnifies rounding errors by a with each step. On a gradient of rank one, a run of five steps
/// is as far off as bf16, and runs of three are 30 times closer.
const LONGEST_RUN: u32 = 3;
/// PyTorch's limit.
const MAX_STEPS: u32 = 99;
/// Coefficients that can take a singular value past this are refused.
const MAX_SINGULAR_VALUE: f64 = 100.0;

/// How the shape of a matrix scales [`Muon`](crate::Muon)'s step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AdjustLr {
    /// By √max(1, rows / columns).
    Original,
    /// By 0.2·√max(rows, columns), so that a rate which suits AdamW suits Muon too.
    MatchRmsAdamw,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Iteration {
    pub coefficients: [f64; 3],
    pub steps: u32,
    pub eps: f64,
    pub adjust_lr: AdjustLr,
}

/// One matrix's scratch memory has this many slots. The first [`LARGE_SLOTS`] have the size of X,
/// and the others that of A. X starts in the first.
pub(crate) const SLOTS: usize = 5;
pub(crate) const LARGE_SLOTS: usize = 2;
/// The bytes of each slot for all matrices that are iterated at once. Only a matrix that is larger
/// by itself takes more.
pub(crate) const SLOT_BYTES: [u64; SLOTS] = [80 << 20, 80 << 20, 30 << 20, 30 << 20, 30 << 20];

/// A matrix that is stored row by row in a slot.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stored {
    pub slot: usize,
    pub rows: usize,
    pub columns: usize,
}

/// target = scale·left·right + left_share·left + diagonal·I. The target is neither factor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Product {
    pub target: Stored,
    /// The left and the right one, and whether each is transposed first.
    pub factors: [(Stored, bool); 2],
    pub scale: f32,
    /// Like `diagonal`, it is zero unless the left factor and the target are both symmetric.
    pub left_share: f32,
    pub diagonal: f32,
    pub symmetric: bool,
}

impl Product {
    pub fn new(target: Stored, factors: [(Stored, bool); 2]) -> Self {
        Self { target, factors, scale: 1.0, left_share: 0.0, diagonal: 0.0, symmetric: false }
    }

    fn symmetric(target: Stored, factors: [(Stored, bool); 2]) -> Self {
        Self { symmetric: true, ..Self::new(target, factors) }
    }

    /// Transposing the left one changes nothing, and lets both be read along their rows.
    fn of_squares(target: Stored, left: Stored, right: Stored) -> Self {
        Self::symmetric(target, [(left, true), (right, false)])
    }

    /// How many terms each element of the target sums.
    pub fn depth(&self) -> usize {
        let (left, transposed) = self.factors[0];
        if transposed { left.rows } else { left.columns }
    }

    /// Multiplications and additions. Of a symmetric target, one triangle counts.
    pub fn operations(&self) -> u64 {
        let [rows, columns, depth] =
            [self.target.rows, self.target.columns, self.depth()].map(|len| len as u64);
        let per_row = if self.symmetric { columns + 1 } else { 2 * columns };
        depth.saturating_mul(rows).saturating_mul(per_row)
    }
}

impl Iteration {
    pub fn check(&self) -> Checked {
        check::factor("eps", self.eps)?;
        let problem = format_args!("is {}, but must be at most {MAX_STEPS}", self.steps);
        check::that("ns_steps", self.steps <= MAX_STEPS, problem)?;
        for coefficient in self.coefficients {
            check::between("ns_coefficients", coefficient, -1e3, 1e3)?;
        }
        let [a, b, c] = self.coefficients;
        let image = |x: f64| (x * (a + x * x * (b + x * x * c))).abs();
        // Rounding can leave the first singular value a little above 1.
        let mut largest = 1.001;
        for _ in 0..self.steps {
            largest =
                (1..=256).map(|at| image(largest * f64::from(at) / 256.0)).fold(0.0, f64::max);
            let problem = format_args!("are {:?}, with which the iteration diverges", (a, b, c));
            check::that("ns_coefficients", largest <= MAX_SINGULAR_VALUE, problem)?;
        }
        Ok(())
    }

    /// Equal for equal iterations, and hashable.
    pub fn key(&self) -> ([u64; 3], u32, u64, AdjustLr) {
        (self.coefficients.map(f64::to_bits), self.steps, self.eps.to_bits(), self.adjust_lr)
    }

    /// The factor s on the step of a matrix.
    fn step_factor(&self, [rows, columns]: [usize; 2]) -> f64 {
        match self.adjust_lr {
            AdjustLr::Original => (rows as f64 / columns as f64).max(1.0).sqrt(),
            AdjustLr::MatchRmsAdamw => 0.2 * (rows.max(columns) as f64).sqrt(),
        }
    }

    /// What the normalised X is multiplied by before the products. With any step, the last
    /// product applies s instead.
    pub fn start_factor(&self, shape: [usize; 2]) -> f64 {
        if self.steps == 0 { self.step_factor(shape) } else { 1.0 }
    }

    /// The products that turn the normalised X into s·X, and the slot in which that ends.
    pub fn products(&self, [rows, columns]: [usize; 2]) -> (Vec<Product>, usize) {
        let (side, is_tall) = (rows.min(columns), rows > columns);
        let square = |slot| Stored { slot, rows: side, columns: side };
        let [mut x, mut spare] = [0, 1].map(|slot| Stored { slot, rows, columns });
        let [mut gram, mut p, mut q] = [2, 3, 4].map(square);
        let [a, b, c] = self.coefficients.map(|coefficient| coefficient as f32);
        // A nearly square X is hardly larger than A, so longer runs would save nothing.
        let longest = if 4 * rows.max(columns) > 5 * side { LONGEST_RUN } else { 1 };

        let (mut products, mut left) = (Vec::new(), self.steps);
        while left > 0 {
            let run = left / left.div_ceil(longest);
            products.push(Product::symmetric(gram, [(x, is_tall), (x, !is_tall)]));
            for step in 1..=run {
                let polynomial = Product::of_squares(p, gram, gram);
                products.push(Product { scale: c, left_share: b, diagonal: a, ..polynomial });
                let (goes_on, half_done, this_p) = (step < run, square(spare.slot), p);
                products.extend(goes_on.then(|| Product::of_squares(half_done, p, gram)));
                if step == 1 {
                    (q, p) = (p, q);
                } else {
                    // The old Gram matrix is no longer needed, so the new Q takes its slot.
                    products.push(Product::of_squares(gram, p, q));
                    (q, gram) = (gram, q);
                }
                products.extend(goes_on.then(|| Product::of_squares(gram, half_done, this_p)));
            }
            left -= run;
            let factors = if is_tall { [(x, false), (q, false)] } else { [(q, true), (x, false)] };
            let scale = if left == 0 { self.step_factor([rows, columns]) as f32 } else { 1.0 };
            products.push(Product { scale, ..Product::new(spare, factors) });
            (x, spare) = (spare, x);
        }
        (products, x.slot)
    }
}
