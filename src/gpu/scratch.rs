//! The memory in which `shaders/pool/` adds up a tensor's rows and columns.

use crate::rules::pool::Pool;

/// The elements in a part of a row. Short parts give many threads work.
const ROW_PART: usize = 128;
/// The rows in a part of a column, which is the shader's `STRIP`.
const STRIP: usize = 256;

pub(super) struct Scratch {
    /// How many partial sums a row has, and how many a column.
    pub parts: [usize; 2],
    /// The words for the rows' sums, the columns' sums and the rows' factors, in that order.
    pub lens: [u64; 3],
}

impl Scratch {
    pub fn of(pool: Pool) -> Self {
        let parts = [pool.columns.div_ceil(ROW_PART), pool.rows.div_ceil(STRIP)];
        let [rows, columns] = pool.moments().map(|len| len as u64);
        let factors = if pool.is_factored { rows } else { 0 };
        Self { parts, lens: [rows * parts[0] as u64, columns * parts[1] as u64, factors] }
    }

    pub fn bytes(&self) -> u64 {
        (4 * self.lens.iter().sum::<u64>()).next_multiple_of(16)
    }
}
