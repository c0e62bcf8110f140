//! Finds a job's visible rows.

use std::ops::Range;

use super::job::Job;
use super::sweep::vectorised;

impl Job<'_> {
    /// Lists the runs of elements that take this step, counted from the job's start.
    pub fn find_runs(&self, runs: &mut Vec<Range<usize>>) {
        runs.clear();
        let Some(mask) = self.part.mask else {
            runs.extend(self.part.has_grads.then_some(0..self.len));
            return;
        };
        let (row_len, skipped) = (self.part.row_len, self.start % self.part.row_len);
        let element = |row: usize| (row * row_len).saturating_sub(skipped).min(self.len);
        let flags = &mask[self.start / row_len..(self.start + self.len).div_ceil(row_len)];
        // On bits, since a branch for each flag would often be mispredicted.
        for (first_row, flags) in (0..).step_by(64).zip(flags.chunks(64)) {
            let mut bits = flag_bits(flags);
            while bits != 0 {
                // Adding the lowest bit carries through its run.
                let carried = bits.wrapping_add(bits & bits.wrapping_neg());
                let [start, end] =
                    [bits, carried].map(|bits| element(first_row + bits.trailing_zeros() as usize));
                match runs.last_mut() {
                    Some(last) if last.end == start => last.end = end,
                    _ => runs.push(start..end),
                }
                bits &= carried;
            }
        }
    }
}

vectorised! {
    fn flag_bits(flags: &[u32]) -> u64 {
        flags.iter().enumerate().fold(0, |bits, (row, &flag)| bits | (u64::from(flag != 0) << row))
    }
}
