//! The largest inputs that are accepted. Anything larger is refused before memory is allocated.

use crate::error::{Error, Result};

/// Tensors in one optimizer.
pub const MAX_TENSORS: u64 = 1 << 20;
/// Parameter groups in one optimizer.
pub const MAX_GROUPS: u64 = MAX_TENSORS;
/// Elements in one tensor. Shaders count them in 32 bits, with room for a partial chunk.
pub const MAX_TENSOR_ELEMENTS: u64 = (1 << 32) - (1 << 20);
/// Elements in one optimizer.
pub const MAX_ELEMENTS: u64 = 1 << 38;
/// Dimensions of one tensor.
pub const MAX_DIMENSIONS: u64 = 32;
/// Bytes in a tensor's name.
pub const MAX_NAME_BYTES: u64 = 1024;
/// Step counts stop here. Later steps still apply, with the schedule and rounding noise of this one.
pub const MAX_STEPS: u32 = u32::MAX;
/// Segments in a schedule. Their restarts do not count.
pub const MAX_SCHEDULE_SEGMENTS: u64 = 32;
/// Bytes in a [replay case](crate::replay).
pub const MAX_CASE_BYTES: u64 = 64 << 20;
/// Steps in a replay case, with repeats.
pub const MAX_CASE_STEPS: u64 = 1_000_000;
/// A replay case's steps times its elements, where each tensor adds 1024 elements.
pub const MAX_CASE_WORK: u64 = 1 << 32;
/// Bytes in a safetensors file's header, which is the most that the format allows. A checkpoint's
/// manifest and an index of shards get the same.
pub const MAX_CHECKPOINT_HEADER_BYTES: u64 = 100_000_000;

pub(crate) fn check(size: u64, limit: u64, what: impl FnOnce() -> String) -> Result<()> {
    if size <= limit { Ok(()) } else { Err(Error::TooLarge { what: what(), limit }) }
}
