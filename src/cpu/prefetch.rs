//! Asks for memory before it is needed, on x86-64. This makes a dense step up to a tenth faster,
//! and one with a tenth of the rows visible 1.7 times as fast.

use std::ops::Range;

use super::job::Job;
use crate::formats::format::Format;
use crate::model::layout::Array;

const CACHE_LINE: usize = 64;
/// How many runs of visible rows are fetched ahead of the one being updated.
const RUNS_AHEAD: usize = 4;
/// How much of such a run is fetched: the hardware foresees the rest, but not the jump to it.
const RUN_START: usize = 128;

/// How many vectors ahead of itself the inner loop fetches. In f32, more costs SGD a tenth.
pub(super) fn vectors_ahead(weights: Format) -> usize {
    if weights == Format::F32 { 10 } else { 32 }
}

/// The same for surveys and tensors with a pool. They read few arrays, so that distance would keep
/// too few lines on their way.
pub(super) const FAR_AHEAD: usize = 48;

/// A job's arrays, as addresses with the bytes per element. They are never dereferenced.
pub(super) struct Streams {
    arrays: [(*const u8, usize); Array::ALL.len()],
    count: usize,
}

impl Streams {
    pub fn new(job: &Job, runs: &[Range<usize>]) -> Self {
        let mut streams = Self { arrays: [(std::ptr::null(), 0); Array::ALL.len()], count: 0 };
        // Scales are too few to matter.
        for bytes in
            job.arrays.0.iter().filter(|bytes| runs.len() > RUNS_AHEAD && bytes.len() >= job.len)
        {
            streams.arrays[streams.count] = (bytes.as_ptr(), bytes.len() / job.len);
            streams.count += 1;
        }
        streams
    }

    /// Call before updating `runs[index]`.
    pub fn fetch_run(&self, runs: &[Range<usize>], index: usize) {
        let Some(run) = runs.get(index + RUNS_AHEAD) else { return };
        for &(start, size) in &self.arrays[..self.count] {
            let end = start.wrapping_add(run.end.min(run.start + RUN_START) * size);
            let mut line = start
                .wrapping_add(run.start * size)
                .map_addr(|address| address & !(CACHE_LINE - 1));
            while line < end {
                prefetch(line);
                line = line.wrapping_add(CACHE_LINE);
            }
        }
    }
}

#[inline(always)]
pub(super) fn prefetch(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch is only a hint: it cannot fault.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_line.cast());
    }
}
