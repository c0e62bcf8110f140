//! Host memory for the arrays that the optimizer owns.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use rayon::prelude::*;

use crate::error::{Error, Result};
use crate::formats::format::Format;
use crate::math::number::Float;
use crate::model::description::{Description, TensorId};
use crate::model::layout::{Array, Coding, PerArray, Span};
use crate::optimizer::memory;
use crate::optimizer::memory::Memory;

/// A tensor's arrays as bytes. Those it lacks are empty.
pub(super) type View<'a> = PerArray<&'a mut [u8]>;

const CACHE_LINE: u64 = 64;
const PAGE: u64 = 4096;
/// Arrays start this far apart within a page, so that their streams use different cache sets
/// and a load is not mistaken for an earlier store.
const SKEW: u64 = 7 * CACHE_LINE;

/// Allocated together. All tensors' weights come first, then all gradients and so on, which
/// makes many small tensors stream like one large one.
struct Bank {
    memory: Memory,
    /// In the order of their addresses.
    parts: Vec<(TensorId, Array, Range<usize>)>,
}

pub(super) struct Store<T> {
    banks: Vec<Option<Bank>>,
    /// For each tensor, its bank and where its arrays start.
    homes: Vec<(usize, PerArray<usize>)>,
    float: PhantomData<T>,
}

/// The size of that many elements, with `T` standing for f32.
pub(super) fn bytes_of<T>(coding: Coding, elements: u64) -> u64 {
    match coding {
        Coding::Float(Format::F32) => elements * size_of::<T>() as u64,
        _ => coding.bytes(elements),
    }
}

// An absent array is an empty slice, whose address need not be aligned.
pub(super) fn cast<E: Pod>(bytes: &[u8]) -> &[E] {
    if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
}

pub(super) fn cast_mut<E: Pod>(bytes: &mut [u8]) -> &mut [E] {
    if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) }
}

impl Bank {
    fn new<T>(description: &Description, ids: &[TensorId]) -> Result<Self> {
        let layouts: Vec<_> =
            ids.iter().map(|id| description.owned_layout(&description.tensors[id.0])).collect();
        let (mut parts, mut end) = (Vec::new(), 0_u64);
        for array in Array::ALL {
            end = end.next_multiple_of(PAGE) + array as u64 * SKEW;
            for (&id, layout) in ids.iter().zip(&layouts) {
                let Some(coding) = layout[array] else { continue };
                let len = bytes_of::<T>(coding, description.tensors[id.0].elements());
                let start = end.next_multiple_of(if len >= PAGE {
                    CACHE_LINE
                } else {
                    size_of::<f64>() as u64
                });
                end = start + len;
                parts.push((id, array, start as usize..end as usize));
            }
        }
        let memory = memory::zeroed(end)
            .ok_or_else(|| Error::OutOfMemory { what: description.allocation_label(ids, end) })?;
        Ok(Self { memory, parts })
    }
}

impl<T: Float> Store<T> {
    pub fn new(description: &Description) -> Result<Self> {
        let ids: Vec<_> = description.tensors().map(|(id, _)| id).collect();
        let mut store = Self {
            banks: Vec::new(),
            homes: vec![Default::default(); ids.len()],
            float: PhantomData,
        };
        store.adopt(Bank::new::<T>(description, &ids)?);
        Ok(store)
    }

    /// Makes `bank` the home of its tensors, and frees the banks that this empties.
    fn adopt(&mut self, bank: Bank) {
        let index = self.banks.iter().take_while(|bank| bank.is_some()).count();
        for (id, array, range) in &bank.parts {
            let (home, starts) = &mut self.homes[id.0];
            (*home, starts[*array]) = (index, range.start);
        }
        self.banks.resize_with(self.banks.len().max(index + 1), || None);
        self.banks[index] = Some(bank);
        for (index, slot) in self.banks.iter_mut().enumerate() {
            slot.take_if(|bank| {
                bank.parts.retain(|(id, ..)| self.homes[id.0].0 == index);
                bank.parts.is_empty()
            });
        }
    }

    pub fn bytes(&self) -> u64 {
        self.banks.iter().flatten().map(|bank| bank.memory.len() as u64).sum()
    }

    fn locate(&self, description: &Description, span: &Span) -> (usize, Range<usize>) {
        let (bank, starts) = self.homes[span.tensor.0];
        let coding = description.coding(span.tensor, span.array);
        let at = |element| starts[span.array] + bytes_of::<T>(coding, element) as usize;
        (bank, at(span.elements.start)..at(span.elements.end))
    }

    pub fn span(&self, description: &Description, span: &Span) -> &[u8] {
        let (bank, range) = self.locate(description, span);
        &self.banks[bank].as_ref().expect("an owned array has a bank").memory[range]
    }

    pub fn span_mut(&mut self, description: &Description, span: &Span) -> &mut [u8] {
        let (bank, range) = self.locate(description, span);
        &mut self.banks[bank].as_mut().expect("an owned array has a bank").memory[range]
    }

    /// Gives `take` every array of every tensor.
    pub fn hand_out<'a>(&'a mut self, mut take: impl FnMut(TensorId, Array, &'a mut [u8])) {
        for Bank { memory, parts } in self.banks.iter_mut().flatten() {
            let (mut rest, mut position) = (&mut memory[..], 0);
            for (id, array, range) in parts {
                let bytes;
                (bytes, rest) = rest[range.start - position..].split_at_mut(range.len());
                take(*id, *array, bytes);
                position = range.end;
            }
        }
    }

    /// Moves `ids` into a new bank in which row `i` is old row `origins[i]`, or fresh.
    pub fn gather(
        &mut self,
        old: &Description,
        resized: &Description,
        ids: &[TensorId],
        origins: &[u32],
    ) -> Result<()> {
        let mut bank = Bank::new::<T>(resized, ids)?;
        for (id, array, range) in bank.parts.iter().filter(|(.., range)| !range.is_empty()) {
            let source = self.span(old, &old.whole(*id, *array));
            let row_bytes = range.len() / origins.len();
            let word = old.initial_word(&old.tensors[id.0], *array);
            let fresh = match old.coding(*id, *array) {
                Coding::Float(Format::F32) => {
                    bytemuck::bytes_of(&T::from(f32::from_bits(word))).to_vec()
                }
                _ => word.to_le_bytes().to_vec(),
            };
            let rows = bank.memory[range.clone()].par_chunks_mut(row_bytes).zip(origins);
            rows.with_min_len(1024).for_each(|(row, &origin)| {
                match source.chunks_exact(row_bytes).nth(origin as usize) {
                    Some(old_row) => row.copy_from_slice(old_row),
                    None => row
                        .iter_mut()
                        .zip(fresh.iter().cycle())
                        .for_each(|(byte, fresh)| *byte = *fresh),
                }
            });
        }
        self.adopt(bank);
        Ok(())
    }
}
