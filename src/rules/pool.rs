//! Second moments that the elements of a row or of a column share.
//!
//! A rule that pools declares a mean square for each element, and updates it as any other rule
//! does. In a tensor that has a [`Pool`], the backend keeps the means of rows and columns in its
//! place, and moves those on before the update. It hands the rule each element's estimate with a
//! share of zero for the new gradient, so the rule leaves the estimate as it is.

/// Where a rule that pools has the new square's share among its scalars.
pub(crate) const SHARE: usize = 3;
/// Where it has the L2 penalty among its options, which counts as part of the gradient.
pub(crate) const PENALTY: usize = 2;
/// Where a factored rule has the least divisor of its estimates among its options.
pub(crate) const FLOOR: usize = 4;

/// How a rule pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pooling {
    /// The place of the mean square in the rule's state. It is the last array that is kept.
    pub slot: usize,
    /// The name of the rows' moments, which take that place.
    pub rows: &'static str,
    /// For a factored rule, the name of the columns' moments, which take the next one.
    pub columns: Option<&'static str>,
}

/// A tensor as a stack of matrices.
///
/// An element's estimate is its row's moment. In a factored pool that is multiplied by its column's
/// moment, and divided by the mean of the matrix's row moments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pool {
    pub matrices: usize,
    /// In each matrix.
    pub rows: usize,
    pub columns: usize,
    pub is_factored: bool,
}

impl Pooling {
    /// `None` if a tensor of `shape` has nothing to pool, and keeps a moment for each element.
    pub fn pool(self, shape: &[usize]) -> Option<Pool> {
        let product = |sizes: &[usize]| sizes.iter().fold(1, |all, &size| size.saturating_mul(all));
        match (self.columns, shape) {
            (None, &[rows, ref rest @ ..]) if product(rest) > 1 => {
                Some(Pool { matrices: 1, rows, columns: product(rest), is_factored: false })
            }
            (Some(_), &[ref stack @ .., rows, columns]) if product(shape) > 0 => {
                Some(Pool { matrices: product(stack), rows, columns, is_factored: true })
            }
            _ => None,
        }
    }
}

impl Pool {
    /// How many moments there are of rows, and how many of columns.
    pub fn moments(self) -> [usize; 2] {
        [self.rows, if self.is_factored { self.columns } else { 0 }].map(|len| len * self.matrices)
    }
}
