//! Reads a checkpoint's tensors piece by piece, so that memory stays bounded.
//!
//! Another program can rewrite a file at any time. So the first pass, which verifies the checksum,
//! keeps the CRC of every piece, and each later read is held against it.

use std::borrow::Cow;
use std::ops::Range;

use crc32fast::Hasher;
use rayon::prelude::*;

use super::container::invalid;
use super::saved::{Checkpoint, SavedTensor};
use super::{container, version_1};
use crate::error::Result;
use crate::files::header::Entry;
use crate::files::source::changed;
use crate::formats::blocks;
use crate::formats::blocks::Moments;
use crate::formats::format::Format;
use crate::formats::weights::drop_stale_masters;
use crate::model::layout::{Array, Coding, PerArray};

/// The most elements in a piece.
const PIECE: u64 = 1 << 16;
/// The most pieces that are read together, in parallel, before they are used in turn.
const BATCH: usize = 8;

/// Some elements of a saved tensor.
pub(super) struct Extent {
    /// The tensor's position in the checkpoint.
    pub tensor: usize,
    pub elements: Range<u64>,
}

/// Cuts the tensors that have arrays into pieces. `sizes` has the elements of each.
pub(super) fn extents(tensors: &[SavedTensor], sizes: impl Iterator<Item = u64>) -> Vec<Extent> {
    let mut extents = Vec::new();
    for (tensor, (saved, size)) in tensors.iter().zip(sizes).enumerate() {
        if Array::ALL.into_iter().any(|array| saved.has(array)) {
            let piece = |start: u64| Extent { tensor, elements: start..size.min(start + PIECE) };
            extents.extend((0..size).step_by(PIECE as usize).map(piece));
        }
    }
    extents
}

/// Room for the arrays of one piece, to be used again for the next.
type Buffers = PerArray<Vec<u8>>;

/// The bytes of every saved array, for one extent.
pub(super) struct Piece<'a> {
    pub extent: &'a Extent,
    saved: &'a SavedTensor,
    /// Empty for an array that was not saved.
    pub bytes: PerArray<&'a [u8]>,
}

pub(super) fn floats(format: Format, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / format.size()];
    format.decode(bytes, &mut values);
    values
}

impl<'a> Piece<'a> {
    fn sums(&self) -> PerArray<u32> {
        PerArray::from_fn(|array| crc32fast::hash(self.bytes[array]))
    }

    /// Empty unless the array was saved element by element.
    pub fn floats(&self, array: Array) -> Cow<'a, [f32]> {
        let bytes = self.bytes[array];
        match (self.saved.arrays[array], bytemuck::try_cast_slice(bytes)) {
            (Some((Coding::Float(Format::F32), _)), Ok(aligned)) => aligned.into(),
            (Some((Coding::Float(format), _)), _) => floats(format, bytes).into(),
            _ => Default::default(),
        }
    }

    /// Arrays that the rule lacks are empty.
    pub fn state(&self) -> [Cow<'a, [f32]>; 3] {
        let mut values = Array::STATE.map(|array| self.floats(array));
        if self.saved.has(Array::Scales) {
            let codes =
                Moments { first: self.bytes[Array::First], second: self.bytes[Array::Second] };
            let decoded = blocks::decode(self.saved.signed_code, codes, self.bytes[Array::Scales]);
            let Range { start, end } = self.extent.elements;
            for (values, mut moment) in values.iter_mut().zip(decoded) {
                moment.truncate((end - start) as usize);
                *values = moment.into();
            }
        }
        values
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
        let (extent, source) = (&self.extents[index], &self.container.source);
        let mut piece =
            Piece { extent, saved: &self.tensors[extent.tensor], bytes: PerArray::default() };
        for (array, buffer) in Array::ALL.into_iter().zip(&mut buffers.0) {
            let Some((coding, slot)) = piece.saved.arrays[array] else { continue };
            let at = |element| self.container.arrays[slot].bytes.start + coding.bytes(element);
            let range = at(extent.elements.start)..at(extent.elements.end);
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
        let pieces = (0..self.extents.len()).into_par_iter().map_init(Buffers::default, visit);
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
        for (Extent { tensor, elements }, sums) in self.extents.iter().zip(sums) {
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
            .map(|tensor| self.extents.partition_point(|extent| extent.tensor < tensor));
        let mut buffers: [Buffers; BATCH] = Default::default();
        for first in (start..end).step_by(BATCH) {
            let batch = (first..end).into_par_iter().zip(&mut buffers);
            let batch = batch.map(|(index, buffers)| self.piece(index, buffers));
            batch.collect::<Result<Vec<_>>>()?.iter().try_for_each(&mut sink)?;
        }
        Ok(())
    }
}
