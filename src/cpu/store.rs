//! Host memory for the arrays that the optimizer owns.

use std::num::NonZeroU64;
use std::ops::Range;

use bytemuck::Pod;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::{Error, Result};
use crate::model::description::Description;
use crate::model::layout::{Array, Lot, Span};
use crate::optimizer::memory;
use crate::optimizer::memory::{Memory, Usage};
use crate::optimizer::run::{Record, Run};
use crate::step::statistics::Counters;

const CACHE_LINE: u64 = 64;
const PAGE: u64 = 4096;
/// In a large bank, arrays start this far apart within a page, so that their streams use different
/// cache sets and a load is not mistaken for an earlier store.
const SKEW: u64 = 7 * CACHE_LINE;
const LARGE_BANK: u64 = 1 << 20;

/// What the backend keeps for one tensor.
#[derive(Debug, Default)]
pub struct CpuHome {
    /// For each [`Lot`], the key of its bank.
    banks: [Option<NonZeroU64>; Lot::ALL.len()],
    pub(super) counters: Counters,
    pub(super) mask: Option<Vec<u32>>,
}

impl CpuHome {
    /// Whether both tensors are in the same banks, and have come equally far.
    pub(super) fn goes_with(&self, other: &Self) -> bool {
        let progress = |Counters { step, running, .. }: Counters| (step, running);
        self.banks == other.banks && progress(self.counters) == progress(other.counters)
    }
}

/// Where an array of `len` bytes may start.
fn alignment(len: u64) -> u64 {
    if len >= PAGE { CACHE_LINE } else { 4 }
}

/// Whether a new bank leaves no padding between neighbours' arrays of these many bytes.
pub(super) fn lie_end_to_end(first: u64, second: u64) -> bool {
    second > 0 && alignment(first) >= alignment(second) && first.is_multiple_of(alignment(second))
}

// An absent array is an empty slice, whose address need not be aligned.
pub(super) fn cast<E: Pod>(bytes: &[u8]) -> &[E] {
    if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
}

pub(super) fn cast_mut<E: Pod>(bytes: &mut [u8]) -> &mut [E] {
    if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) }
}

/// One tensor's array within a bank.
struct Entry {
    position: usize,
    array: Array,
    range: Range<usize>,
}

/// One lot of some tensors, allocated together. All their weights come first, then all gradients
/// and so on, which makes many small tensors stream like one large one.
pub(super) struct Bank {
    lot: Lot,
    memory: Memory,
    /// By array and then by position, which is also the order of their addresses.
    entries: Vec<Entry>,
    /// The bytes of the entries that have left.
    freed: u64,
}

impl Bank {
    /// Zeroed, for the tensors at `positions`.
    pub fn new(description: &Description, lot: Lot, positions: &[usize]) -> Result<Self> {
        let mut sizes = Vec::new();
        for &position in positions {
            let tensor = &description.tensors[position];
            let codings = description.layout(tensor).owned(lot, tensor.storage).codings();
            let lens =
                codings.map(|(array, coding)| (array, position, coding.bytes(tensor.elements())));
            sizes.extend(lens.filter(|&(.., len)| len > 0));
        }
        sizes.sort_by_key(|&(array, position, _)| (array.index(), position));
        let is_large = sizes.iter().map(|&(.., len)| len).sum::<u64>() >= LARGE_BANK;
        let (mut entries, mut end) = (Vec::<Entry>::with_capacity(sizes.len()), 0_u64);
        for (array, position, len) in sizes {
            if is_large && entries.last().is_none_or(|last| last.array != array) {
                end += (array.index() as u64 * SKEW).wrapping_sub(end) % PAGE;
            }
            let start = end.next_multiple_of(alignment(len));
            end = start + len;
            entries.push(Entry { position, array, range: start as usize..end as usize });
        }
        let too_large =
            || Error::OutOfMemory { what: description.allocation_label(positions, end) };
        Ok(Self { lot, memory: memory::zeroed(end).ok_or_else(too_large)?, entries, freed: 0 })
    }

    /// Empty for an array that it does not hold.
    fn range(&self, position: usize, array: Array) -> Range<usize> {
        let key = |entry: &Entry| (entry.array.index(), entry.position);
        let found = self.entries.binary_search_by_key(&(array.index(), position), key);
        found.map_or(0..0, |index| self.entries[index].range.clone())
    }

    pub fn array_mut(&mut self, position: usize, array: Array) -> &mut [u8] {
        let range = self.range(position, array);
        &mut self.memory[range]
    }
}

#[derive(Default)]
pub(super) struct Store {
    banks: FxHashMap<NonZeroU64, Bank>,
    banks_made: u64,
}

fn byte_range(description: &Description, span: &Span) -> Range<usize> {
    let Range { start, end } = description.byte_range(span);
    start as usize..end as usize
}

impl Store {
    pub fn bytes(&self) -> u64 {
        self.banks.values().map(|bank| bank.memory.len() as u64).sum()
    }

    /// Makes `bank` the home of its lot for the tensors at `positions`.
    pub fn adopt(&mut self, records: &mut [Record<CpuHome>], positions: &[usize], bank: Bank) {
        self.release(records, bank.lot, positions);
        if !bank.entries.is_empty() {
            let key = NonZeroU64::MIN.saturating_add(self.banks_made);
            for entry in &bank.entries {
                records[entry.position].home.banks[bank.lot as usize] = Some(key);
            }
            self.banks.insert(key, bank);
            self.banks_made += 1;
        }
    }

    /// Takes the tensors' `lot` out of its banks, and frees the banks that this empties.
    pub fn release(&mut self, records: &mut [Record<CpuHome>], lot: Lot, positions: &[usize]) {
        let left: FxHashSet<_> = positions
            .iter()
            .filter_map(|&at| records[at].home.banks[lot as usize].take())
            .collect();
        for key in left {
            let Bank { entries, freed, .. } =
                self.banks.get_mut(&key).expect("a bank stays while it has tensors");
            let has_left =
                |entry: &mut Entry| records[entry.position].home.banks[lot as usize].is_none();
            *freed += entries
                .extract_if(.., has_left)
                .map(|entry| entry.range.len().next_multiple_of(4) as u64)
                .sum::<u64>();
            if entries.is_empty() {
                self.banks.remove(&key);
            }
        }
    }

    /// For tensors whose records are about to be removed. `positions` ascend.
    pub fn remove(&mut self, records: &mut [Record<CpuHome>], positions: &[usize]) {
        Lot::ALL.into_iter().for_each(|lot| self.release(records, lot, positions));
        for entry in self.banks.values_mut().flat_map(|bank| &mut bank.entries) {
            entry.position -= positions.partition_point(|&removed| removed < entry.position);
        }
    }

    /// The tensors that should move, because their banks of `lot` have too much unused room.
    pub fn stranded(&self, lot: Lot) -> Vec<usize> {
        let usages = self.banks.values().filter(|bank| bank.lot == lot).map(|bank| {
            let size = bank.memory.len() as u64;
            (bank, Usage { used: size.saturating_sub(bank.freed), size })
        });
        let entries = memory::wasteful(usages).flat_map(|bank| &bank.entries);
        let mut positions: Vec<_> = entries.map(|entry| entry.position).collect();
        positions.sort_unstable();
        positions.dedup();
        positions
    }

    /// Empty for an array that the tensor does not have.
    pub fn array(&self, run: &Run<CpuHome>, position: usize, array: Array) -> &[u8] {
        let bank =
            run.records[position].home.banks[array.lot() as usize].map(|key| &self.banks[&key]);
        bank.map_or(&[], |bank| &bank.memory[bank.range(position, array)])
    }

    pub fn span(&self, run: &Run<CpuHome>, span: &Span) -> &[u8] {
        &self.array(run, span.tensor, span.array)[byte_range(&run.description, span)]
    }

    pub fn span_mut(&mut self, run: &Run<CpuHome>, span: &Span) -> &mut [u8] {
        let key = run.records[span.tensor].home.banks[span.array.lot() as usize];
        let array = key
            .and_then(|key| self.banks.get_mut(&key))
            .map(|bank| bank.array_mut(span.tensor, span.array));
        &mut array.unwrap_or_default()[byte_range(&run.description, span)]
    }

    /// Whether no tensor has left the banks that this one is in.
    pub fn has_no_gaps(&self, home: &CpuHome) -> bool {
        home.banks.iter().flatten().all(|key| self.banks[key].freed == 0)
    }

    /// Gives `take` every array of every tensor, with the tensor's position. `together` says how many
    /// neighbours from a position on are to come as one. Their arrays must lie end to end.
    pub fn hand_out<'a>(
        &'a mut self,
        together: impl Fn(usize) -> usize,
        mut take: impl FnMut(usize, Array, &'a mut [u8]),
    ) {
        for Bank { memory, entries, .. } in self.banks.values_mut() {
            let (mut rest, mut passed, mut entries) = (&mut memory[..], 0, &entries[..]);
            while let [Entry { position, array, range }, ..] = entries {
                let count = together(*position);
                let end = entries[count - 1].range.end;
                let taken =
                    rest.split_off_mut(..end - passed).expect("entries lie within their bank");
                take(*position, *array, &mut taken[range.start - passed..]);
                (passed, entries) = (end, &entries[count..]);
            }
        }
    }
}

impl std::fmt::Debug for Store {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Store").field("bytes", &self.bytes()).finish_non_exhaustive()
    }
}
