//! Finds a job's visible rows.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u32x16};

use super::job::Job;
use crate::math::simd::{LANES, read_padded};

impl Job<'_> {
    /// Replaces `runs` by the runs between them.
    pub fn invert_runs(&self, runs: &mut Vec<Range<usize>>) {
        let mut end = 0;
        for run in runs.iter_mut() {
            (*run, end) = (end..run.start, run.end);
        }
        runs.push(end..self.len);
        runs.retain(|run| !run.is_empty());
    }

    /// Lists the runs of elements that take this step, counted from the job's start.
    pub fn find_runs(&self, level: Level, runs: &mut Vec<Range<usize>>) {
        runs.clear();
        let Some(mask) = self.part.mask else {
            runs.extend(self.part.trains.then_some(0..self.len));
            return;
        };
        let (row_len, skipped) = (self.part.row_len, self.start % self.part.row_len);
        let element = |row: usize| (row * row_len).saturating_sub(skipped).min(self.len);
        let flags = &mask[self.start / row_len..(self.start + self.len).div_ceil(row_len)];
        // On bits, since a branch for each flag would often be mispredicted.
        for (first_row, flags) in (0..).step_by(64).zip(flags.chunks(64)) {
            let mut bits = dispatch!(level, simd => flag_bits(simd, flags));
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

#[inline(always)]
fn flag_bits<S: Simd>(simd: S, flags: &[u32]) -> u64 {
    let mut bits = 0;
    for (index, flags) in flags.chunks(LANES).enumerate() {
        let flags = u32x16::load_array(simd, read_padded(bytemuck::cast_slice(flags)));
        bits |= flags.simd_ne(0).to_bitmask() << (index * LANES);
    }
    bits
}
