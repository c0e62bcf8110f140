//! The checksum of format version 1: one CRC over all of a file's other bytes.

use std::cmp::Reverse;

use crc32fast::Hasher;
use rustc_hash::FxHashMap;

use super::container::header;
use crate::files::header::Entry;
use crate::model::tensor::Tensor;

/// The order in which the library of release 0.1.0 wrote the kinds of arrays, among those of one width.
const KINDS: [&[&str]; 9] = [
    &["step"],
    &["column_rates"],
    &["weights"],
    &["exp_avg", "momentum_buffer"],
    &["exp_avg_sq", "square_avg", "sum"],
    &["max_exp_avg_sq", "grad_avg"],
    &["master"],
    &["average"],
    &["scales"],
];

/// Whether `checksum` holds for the file as it is, or as it was laid out before another program
/// saved it again. `arrays` are in the file's order, each with the CRC of its bytes, and lack the
/// checksum's own.
pub(super) fn checksum_holds(
    checksum: u32,
    header_sum: Hasher,
    arrays: Vec<(&Entry, Hasher)>,
    tensors: &[Tensor],
) -> bool {
    if chained(header_sum, &arrays) == checksum {
        return true;
    }
    let own_entry = Entry::checksum();
    let mut by_library = [arrays, vec![(&own_entry, Hasher::new())]].concat();
    let mut by_converter = by_library.clone();
    let positions: FxHashMap<_, usize> = tensors.iter().map(|t| &*t.name).zip(0..).collect();
    by_library.sort_by_cached_key(|(entry, _)| {
        let (kind, name) = entry.key.split_once('/').unwrap_or_default();
        // The manifest and the checksum have no kind, and come last.
        let rank = KINDS.iter().position(|kinds| kinds.contains(&kind)).unwrap_or(KINDS.len());
        (Reverse(entry.dtype.bitsize()), rank, positions.get(name))
    });
    by_converter.sort_by_key(|&(entry, _)| (Reverse(entry.dtype), &entry.key));
    [by_library, by_converter].iter().any(|arrays| {
        header(1, arrays.iter().map(|&(entry, _)| entry.clone())).is_ok_and(|header| {
            let mut header_sum = Hasher::new();
            header_sum.update(&header);
            chained(header_sum, arrays) == checksum
        })
    })
}

fn chained(mut sum: Hasher, arrays: &[(&Entry, Hasher)]) -> u32 {
    arrays.iter().for_each(|(_, next)| sum.combine(next));
    sum.finalize()
}
