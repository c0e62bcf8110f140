//! A model's weights, in one safetensors file or in several shards.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::floats::{Decoder, is_float};
use crate::error::{Error, Result};
use crate::files::header::{Entry, Header};
use crate::files::source::{InMemory, Source};

/// The most elements that are read at a time, which bounds the memory of a load or an export.
const PIECE: u64 = 1 << 17;

/// Cuts `range` into pieces.
pub(super) fn pieces(Range { start, end }: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    (start..end).step_by(PIECE as usize).map(move |start| start..end.min(start + PIECE))
}

pub(super) fn invalid(problem: impl ToString) -> Error {
    Error::InvalidWeightsFile(problem.to_string())
}

/// One tensor of a [`WeightsFile`].
#[derive(Clone, Debug)]
pub struct StoredTensor {
    pub(super) entry: Entry,
    pub(super) shard: usize,
    /// Where it is in its shard.
    pub(super) bytes: Range<u64>,
}

impl StoredTensor {
    /// Its name, after any [renaming](WeightsFile::rename).
    pub fn name(&self) -> &str {
        &self.entry.key
    }

    /// Its dimensions.
    pub fn shape(&self) -> &[usize] {
        &self.entry.shape
    }

    /// The product of its dimensions.
    pub fn elements(&self) -> u64 {
        self.shape().iter().map(|&size| size as u64).product()
    }

    /// Its type, as safetensors names it: `F32`, `BF16`, `I64` and so on.
    pub fn dtype(&self) -> String {
        self.entry.dtype.to_string()
    }

    /// Whether that is a float type. Other tensors cannot be parameters.
    pub fn is_float(&self) -> bool {
        is_float(self.entry.dtype)
    }

    pub(super) fn decoder(&self) -> Result<Decoder> {
        let (name, dtype) = (self.name(), self.dtype());
        let cause = if self.is_float() { "is packed in blocks" } else { "is not a float type" };
        Decoder::new(self.entry.dtype).ok_or_else(|| {
            invalid(format!(
                "tensor {name:?} is stored as {dtype}, which {cause}; if it is quantized, save it in 16 or 32 bits first"
            ))
        })
    }
}

/// An ordinary `model.safetensors`, or the shards of one. Making it reads only the headers.
///
/// Load it with [`load_weights_from`](crate::Optimizer::load_weights_from) or
/// [`load_matching_weights`](crate::Optimizer::load_matching_weights).
pub struct WeightsFile<'a> {
    shards: Vec<Box<dyn Source + 'a>>,
    tensors: Vec<StoredTensor>,
    /// Where each name is in `tensors`.
    positions: FxHashMap<String, usize>,
}

/// The tensors of `source`, which is to be the shard of that number.
pub(super) fn read_header(
    source: &dyn Source,
    shard: usize,
    label: impl fmt::Display,
) -> Result<Vec<StoredTensor>> {
    let header = Header::read(source, |problem| invalid(format_args!("{label}{problem}")))?;
    let stored = |(entry, bytes)| StoredTensor { entry, shard, bytes };
    Ok(header.arrays.into_iter().map(stored).collect())
}

/// The error is a name that two tensors have.
fn positions(tensors: &[StoredTensor]) -> Result<FxHashMap<String, usize>, &str> {
    let mut positions = FxHashMap::default();
    for (position, tensor) in tensors.iter().enumerate() {
        if positions.insert(tensor.name().to_owned(), position).is_some() {
            return Err(tensor.name());
        }
    }
    Ok(positions)
}

impl<'a> WeightsFile<'a> {
    /// A whole file, given as a slice or a `Vec`. The tensors are not copied.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'a) -> Result<Self> {
        Self::from_source(InMemory(bytes))
    }

    /// The shards of a model, in any order. They need no index.
    pub fn from_shards(
        shards: impl IntoIterator<Item: AsRef<[u8]> + Send + Sync + 'a>,
    ) -> Result<Self> {
        Self::from_sources(shards.into_iter().map(InMemory))
    }

    /// A whole file that is read piece by piece, from wherever `source` has it.
    pub fn from_source(source: impl Source + 'a) -> Result<Self> {
        Self::whole(source, "")
    }

    /// The shards of a model, each read as in [`from_source`](Self::from_source).
    pub fn from_sources(shards: impl IntoIterator<Item: Source + 'a>) -> Result<Self> {
        let (mut sources, mut tensors) = (Vec::<Box<dyn Source>>::new(), Vec::new());
        for (shard, source) in shards.into_iter().enumerate() {
            tensors.extend(read_header(&source, shard, format_args!("shard {shard}: "))?);
            sources.push(Box::new(source));
        }
        Self::new(sources, tensors)
    }

    /// `label` starts the message for a problem with the file.
    pub(super) fn whole(source: impl Source + 'a, label: impl fmt::Display) -> Result<Self> {
        let tensors = read_header(&source, 0, label)?;
        Self::new(vec![Box::new(source)], tensors)
    }

    pub(super) fn new(
        shards: Vec<Box<dyn Source + 'a>>,
        tensors: Vec<StoredTensor>,
    ) -> Result<Self> {
        let twice = |name| invalid(format_args!("two of its shards hold the tensor {name:?}"));
        Ok(Self { shards, positions: positions(&tensors).map_err(twice)?, tensors })
    }

    /// The tensors, in the order in which they are stored.
    pub fn tensors(&self) -> &[StoredTensor] {
        &self.tensors
    }

    /// The tensor called `name`.
    pub(super) fn find(&self, name: &str) -> Option<&StoredTensor> {
        self.positions.get(name).map(|&position| &self.tensors[position])
    }

    /// Gives every tensor the name that `new_name` makes of its present one, such as one with the
    /// prefix that your tensors have. The file itself stays as it is.
    pub fn rename(&mut self, mut new_name: impl FnMut(&str) -> String) -> Result<()> {
        let mut renamed = self.tensors.clone();
        renamed.iter_mut().for_each(|tensor| tensor.entry.key = new_name(tensor.name()));
        self.positions =
            positions(&renamed).map_err(|name| Error::DuplicateTensor { tensor: name.into() })?;
        self.tensors = renamed;
        Ok(())
    }

    /// Forgets the tensors whose names `keep` refuses, such as buffers or a head that you replace.
    /// The file itself stays as it is.
    pub fn retain(&mut self, mut keep: impl FnMut(&str) -> bool) {
        self.tensors.retain(|tensor| keep(tensor.name()));
        self.positions = positions(&self.tensors).expect("the names were already distinct");
    }

    /// The values of the tensor called `name`, from any float type. This is how to get buffers, and
    /// weights that an optimizer borrows and cannot reach.
    pub fn read(&self, name: &str) -> Result<Vec<f32>> {
        let tensor = self.find(name).ok_or_else(|| Error::InvalidTensor {
            tensor: name.into(),
            problem: "the file does not hold it".into(),
        })?;
        tensor.decoder()?;
        let (mut values, mut buffer) = (Vec::new(), Vec::new());
        values
            .try_reserve_exact(tensor.elements() as usize)
            .map_err(|_| Error::OutOfMemory { what: format!("a copy of tensor {name:?}") })?;
        for elements in pieces(0..tensor.elements()) {
            values.extend_from_slice(&self.floats(tensor, elements, &mut buffer)?);
        }
        self.shards[tensor.shard].check_unchanged().map(|()| values)
    }

    /// Some of a tensor's bytes, counted from its first.
    pub(super) fn bytes<'b>(
        &'b self,
        tensor: &StoredTensor,
        range: Range<u64>,
        buffer: &'b mut Vec<u8>,
    ) -> Result<&'b [u8]> {
        let first = tensor.bytes.start;
        self.shards[tensor.shard].read(first + range.start..first + range.end, buffer)
    }

    pub(super) fn floats<'b>(
        &'b self,
        tensor: &StoredTensor,
        elements: Range<u64>,
        buffer: &'b mut Vec<u8>,
    ) -> Result<Cow<'b, [f32]>> {
        let size = tensor.entry.dtype.bitsize() as u64 / 8;
        let bytes = self.bytes(tensor, elements.start * size..elements.end * size, buffer)?;
        Ok(tensor.decoder()?.decode(bytes))
    }

    /// These files have no checksum, so this is what vouches for the bytes that were read before it.
    pub(super) fn check_unchanged(&self) -> Result<()> {
        self.shards.iter().try_for_each(|shard| shard.check_unchanged())
    }
}

impl fmt::Debug for WeightsFile<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("WeightsFile")
            .field("shards", &self.shards.len())
            .field("tensors", &self.tensors.len())
            .finish_non_exhaustive()
    }
}
