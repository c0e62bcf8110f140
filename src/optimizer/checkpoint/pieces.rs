//! Reads a checkpoint's tensors piece by piece, so that memory stays bounded.
//!
//! Another program can rewrite a file at any time. So the first pass, which verifies the checksum,
//! keeps the CRC of every piece, and each later read is held against it.

use std::borrow::Cow;
use std::ops::Range;

use crc32fast::Hasher;

use super::container::invalid;
use super::saved::{Checkpoint, Cut, SavedTensor};
use super::{container, version_1};
use crate::error::Result;
use crate::files::header::Entry;
use crate::files::parallel;
use crate::files::source::changed;
use crate::formats::weights::drop_stale_masters;
use crate::model::coded_state::{StateValues, decode_state};
use crate::model::layout::{Array, Coding, Layout, PerArray};

/// The most pieces that are read together, in parallel, before they are used in turn.
const BATCH: usize = 8;

/// Room for the arrays of one piece, to be used again for the next.
type Buffers = PerArray<Vec<u8>>;

/// The bytes of every saved array, for one cut.
pub(super) struct Piece<'a> {
    pub cut: &'a Cut,
    saved: &'a SavedTensor,
    /// Empty for an array that was not saved.
    pub bytes: PerArray<&'a [u8]>,
}

impl<'a> Piece<'a> {
    fn sums(&self) -> PerArray<u32> {
        PerArray::from_fn(|array| crc32fast::hash(self.bytes[array]))
    }

    /// Empty unless the array was saved element by element.
    pub fn floats(&self, array: Array) -> Cow<'a, [f32]> {
        match self.saved.arrays[array] {
            Some((Coding::Float(format), _)) => format.decoded(self.bytes[array]),
            _ => Cow::default(),
        }
    }

    pub fn state(&self) -> StateValues<'a> {
        let layout = Layout::from_fn(|array| Some(self.saved.arrays[array]?.0));
        let Range { start, end } = self.cut.elements;
        decode_state(&layout, self.saved.signed_code, &self.bytes, (end - start) as usize)
    }

    /// The saved weights with all their digits.
    pub fn full_weights(&self) -> Cow<'a, [f32]> {
        match self.saved.arrays[Array::Weights] {
            Some((Coding::Float(format), _)) if self.saved.has(Array::Master) => {
                let mut values = self.floats(Array::Master);
                drop_stale_masters(format, self.bytes[Array::Weights], values.to_mut());
                values
            }
            _ => self.floats(Array::Weights),
        }
    }
}

impl Checkpoint<'_> {
    fn piece<'a>(&'a self, index: usize, buffers: &'a mut Buffers) -> Result<Piece<'a>> {
        let (cut, source) = (&self.cuts[index], &self.container.source);
        let mut piece = Piece { cut, saved: &self.tensors[cut.tensor], bytes: PerArray::default() };
        for (array, buffer) in Array::ALL.into_iter().zip(&mut buffers.0) {
            let Some((coding, slot)) = piece.saved.arrays[array] else { continue };
            let at = |element| self.container.arrays[slot].bytes.start + coding.bytes(element);
            let range = at(cut.elements.start)..at(cut.elements.end);
            piece.bytes[array] = source.read(range, buffer)?;
        }
        match self.piece_sums.get() {
            Some(sums) if source.can_change() && sums[index].0 != piece.sums().0 => {
                Err(changed("read the checkpoint".into()))
            }
            _ => Ok(piece),
        }
    }

    /// Reads the whole file in parallel, and makes sure that it is sound and unchanged. Only then
    /// does an error from `check` count, since damage would explain it better.
    pub(super) fn verify(&self, check: impl Fn(&Piece) -> Result<()> + Sync) -> Result<()> {
        let is_first_pass = self.piece_sums.get().is_none();
        let visit = |buffers: &mut Buffers, index| {
            let piece = self.piece(index, buffers)?;
            let sums = if is_first_pass { piece.sums() } else { PerArray::default() };
            Ok((sums, check(&piece).err().map(Box::new)))
        };
        let pieces = parallel::map(0..self.cuts.len(), visit).into_iter();
        let (sums, problems): (Vec<_>, Vec<_>) = pieces.collect::<Result<_>>()?;
        if is_first_pass {
            if !self.checksum_holds(&sums) {
                return Err(invalid("it is corrupted: the checksum does not match"));
            }
            self.piece_sums.get_or_init(|| sums);
        }
        problems.into_iter().flatten().next().map_or(Ok(()), |problem| Err(*problem))
    }

    fn checksum_holds(&self, sums: &[PerArray<u32>]) -> bool {
        let mut arrays: Vec<_> =
            self.container.arrays.iter().map(|array| (&array.entry, array.sum.clone())).collect();
        for (Cut { tensor, elements }, sums) in self.cuts.iter().zip(sums) {
            for array in Array::ALL {
                let Some((coding, slot)) = self.tensors[*tensor].arrays[array] else { continue };
                let bytes = coding.bytes(elements.end) - coding.bytes(elements.start);
                arrays[slot].1.combine(&Hasher::new_with_initial_len(sums[array], bytes));
            }
        }
        let own_entry = Entry::checksum();
        arrays.retain(|(entry, _)| **entry != own_entry);
        if self.version == 1 {
            let (header, tensors) = (self.container.header_sum.clone(), &self.description.tensors);
            return version_1::checksum_holds(self.checksum, header, arrays, tensors);
        }
        container::checksum(arrays.into_iter()) == self.checksum
    }

    /// Hands `sink` the verified pieces of the tensors at these positions, in order.
    pub(super) fn read_pieces(
        &self,
        tensors: Range<usize>,
        mut sink: impl FnMut(&Piece) -> Result<()>,
    ) -> Result<()> {
        let [start, end] = [tensors.start, tensors.end]
            .map(|tensor| self.cuts.partition_point(|cut| cut.tensor < tensor));
        let mut buffers: [Buffers; BATCH] = Default::default();
        for first in (start..end).step_by(BATCH) {
            let batch = (first..end).zip(&mut buffers);
            let batch =
                parallel::map(batch, |(): &mut (), (index, buffers)| self.piece(index, buffers));
            batch.into_iter().try_for_each(|piece| sink(&piece?))?;
        }
        Ok(())
    }
}
