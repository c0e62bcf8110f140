//! The ceiling: kernels that move the same bytes as a step, and do no maths.
//!
//! They treat all tensors as one, and know the visible rows beforehand, so what a step pays for
//! tensor boundaries and for reading its mask counts against the step.

pub mod cpu;
pub mod gpu;
pub mod product;

use std::ops::Range;

use anyhow::{Context, Result};
use fusestep::{ArrayBytes, Description};

use super::timing;
use super::workload::Mask;

/// The fewest elements that take whole bytes in every array.
const BLOCK: u64 = 32;
/// A larger workload goes over the same memory several times. This is far past any cache.
const MAX_BYTES: u64 = 1 << 30;
/// The size of a plain copy's source, and of its target.
const COPY_BYTES: u64 = 1 << 28;

/// Several kernels for one [`Traffic`].
pub trait Ceiling {
    fn names(&self) -> Vec<String>;
    /// Runs a kernel `repeats` times to completion, and returns the milliseconds of one.
    fn time(&mut self, kernel: usize, repeats: u32) -> Result<f64>;
}

/// One pass over memory.
#[derive(Clone, Copy)]
struct Pass {
    /// How many arrays it reads, starting with the gradients.
    arrays: usize,
    /// Whether it writes all but the gradients too.
    updates: bool,
}

/// What a step reads and writes.
pub struct Traffic {
    /// For one [`BLOCK`].
    arrays: ArrayBytes,
    elements: u64,
    /// Absent if all rows are visible.
    mask: Option<Mask>,
}

impl Traffic {
    pub fn new(description: &Description, mask: Option<Mask>) -> Result<Self> {
        // A rule may pool only the moments of matrices. The largest tensor stands for all.
        let largest = description.tensors().max_by_key(|(_, tensor)| tensor.elements());
        Ok(Self {
            arrays: description
                .array_bytes(largest.context("there is no tensor")?.0, BLOCK as u32)?,
            elements: description.elements(),
            mask: mask.filter(|mask| mask.flags.contains(&0)),
        })
    }

    /// Bytes read plus bytes written.
    pub fn bytes_moved(&self) -> u64 {
        let read = self.passes().into_iter().flat_map(|pass| self.block_bytes().take(pass.arrays));
        let block = read.sum::<u64>() + self.arrays.updated.iter().sum::<u64>();
        self.visible_elements() * block / BLOCK
    }

    /// The memory that a step goes over, which a cache would have to hold.
    pub fn bytes_touched(&self) -> u64 {
        self.visible_elements() * self.block_bytes().sum::<u64>() / BLOCK
    }

    fn visible_elements(&self) -> u64 {
        self.visible(0..self.elements).map(|run| run.end - run.start).sum()
    }

    /// The bytes of a block in each array, starting with the gradients.
    fn block_bytes(&self) -> impl Iterator<Item = u64> + Clone {
        std::iter::once(self.arrays.grads).chain(self.arrays.updated.iter().copied())
    }

    fn passes(&self) -> Vec<Pass> {
        let ArrayBytes { updated, early_reads, .. } = &self.arrays;
        let early = early_reads.iter().map(|others| Pass { arrays: 1 + others, updates: false });
        early.chain([Pass { arrays: 1 + updated.len(), updates: true }]).collect()
    }

    /// How many elements to allocate: a multiple of `unit`, at most about `limit`.
    fn window(&self, limit: u64, unit: u64) -> u64 {
        let limit = limit.min(MAX_BYTES / self.block_bytes().sum::<u64>() * BLOCK) / unit * unit;
        self.elements.div_ceil(self.elements.div_ceil(limit)).next_multiple_of(unit)
    }

    /// Cuts the elements into parts of `len`.
    fn parts(&self, len: u64) -> impl Iterator<Item = Range<u64>> {
        (0..self.elements).step_by(len as usize).map(move |at| at..self.elements.min(at + len))
    }

    /// The runs of visible elements in `part`, counted from its start.
    fn visible(&self, part: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let (flags, row_len) = match &self.mask {
            Some(Mask { flags, row_len }) => (&flags[..], *row_len),
            None => (&[1][..], self.elements),
        };
        let mut row = part.start / row_len;
        let flags = &flags[row as usize..part.end.div_ceil(row_len) as usize];
        flags.chunk_by(|a, b| a == b).filter_map(move |alike| {
            let start = (row * row_len).max(part.start);
            row += alike.len() as u64;
            let end = (row * row_len).min(part.end);
            (alike[0] != 0).then_some(start - part.start..end - part.start)
        })
    }
}

/// Random bytes to fill memory with, since some hardware moves zeros faster.
fn noise() -> Vec<u8> {
    let mut bytes = vec![0; 1 << 20];
    fastrand::Rng::with_seed(3).fill(&mut bytes);
    bytes
}

/// The bandwidth of a copy of `bytes`: read plus written. `ms_each` is as for [`timing::trial`].
fn gb_per_s(
    bytes: u64,
    max_repeats: u32,
    mut ms_each: impl FnMut(u32) -> Result<f64>,
) -> Result<f64> {
    let copies = timing::trial(max_repeats, &mut ms_each)?.repeats;
    Ok(2.0 * bytes as f64 / timing::median_alone(0.05, || ms_each(copies))? / 1e6)
}
