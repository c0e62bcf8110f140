//! The header of a safetensors file, which says where each array is.

use std::collections::HashMap;
use std::ops::Range;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::source::Source;
use crate::error::{Error, Result};
use crate::formats::format::Format;
use crate::limits;

/// A file starts with the length of its header.
const LENGTH_BYTES: usize = 8;
const LFS_POINTER: &[u8] = b"version https://git-lfs";
const ZIP_ARCHIVE: &[u8] = b"PK\x03\x04";

/// An array's line in the header.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    pub key: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Entry {
    pub fn bytes(&self) -> u64 {
        let times = |bits: u64, &size: &usize| bits.saturating_mul(size as u64);
        self.shape.iter().fold(self.dtype.bitsize() as u64, times) / 8
    }
}

pub(crate) fn dtype_of(format: Format) -> Dtype {
    match format {
        Format::F32 => Dtype::F32,
        Format::Bf16 => Dtype::BF16,
        Format::F16 => Dtype::F16,
    }
}

pub(crate) fn check_text_size(what: &str, bytes: u64) -> Result<()> {
    limits::check(bytes, limits::MAX_CHECKPOINT_HEADER_BYTES, || {
        format!("a file's {what} of {bytes} bytes")
    })
}

/// Why a file that starts with these bytes is not the one that its name promises, if that is plain.
pub(crate) fn impostor(start: &[u8]) -> Option<&'static str> {
    let pointer =
        "it is a Git LFS pointer in place of the real file; fetch that with `git lfs pull`";
    start.starts_with(LFS_POINTER).then_some(pointer)
}

/// What a header says.
pub(crate) struct Header {
    /// Each array with its place in the file, in the file's order.
    pub arrays: Vec<(Entry, Range<u64>)>,
    pub metadata: HashMap<String, String>,
    /// All bytes before the first array.
    pub bytes: Vec<u8>,
}

impl Header {
    /// Also checks that the file has the length that its header claims. `invalid` makes the error
    /// for a problem with the file.
    pub fn read(source: &dyn Source, invalid: impl Fn(String) -> Error) -> Result<Self> {
        let (size, mut buffer) = (source.size(), Vec::new());
        let truncated =
            |needed| invalid(format!("it is truncated: {size} of at least {needed} bytes"));
        let start = source.read(0..size.min(LFS_POINTER.len() as u64), &mut buffer)?;
        let (&length, rest) = start.split_first_chunk().ok_or_else(|| truncated(8))?;
        if rest.first().is_some_and(|&first| first != b'{') {
            let other = match start.starts_with(ZIP_ARCHIVE) {
                true => {
                    "it is not a safetensors file, but a zip archive such as `torch.save` writes"
                }
                false => "it is not a safetensors file",
            };
            return Err(invalid(impostor(start).unwrap_or(other).into()));
        }
        let length = u64::from_le_bytes(length);
        check_text_size("header", length)?;
        let body = LENGTH_BYTES as u64 + length;
        if size < body {
            return Err(truncated(body));
        }
        let bytes = source.read(0..body, &mut buffer)?.to_vec();
        let parsed: Metadata = serde_json::from_slice(&bytes[LENGTH_BYTES..])
            .map_err(|error| invalid(format!("its header is corrupted: {error}")))?;

        let expected = (parsed.data_len() as u64).saturating_add(body);
        match size.checked_sub(expected) {
            None => return Err(truncated(expected)),
            Some(0) => {}
            Some(extra) => return Err(invalid(format!("{extra} bytes follow its end"))),
        }
        let place = |(key, info): (String, &TensorInfo)| {
            let (start, end) = info.data_offsets;
            let entry = Entry { key, dtype: info.dtype, shape: info.shape.clone() };
            (entry, body + start as u64..body + end as u64)
        };
        let mut arrays: Vec<_> = parsed.tensors().into_iter().map(place).collect();
        // Empty arrays share their place, so the key keeps the order the same from run to run.
        arrays.sort_unstable_by(|a, b| (a.1.start, &a.0.key).cmp(&(b.1.start, &b.0.key)));
        Ok(Self { arrays, metadata: parsed.metadata().clone().unwrap_or_default(), bytes })
    }

    /// The start of a file that holds `entries` in this order, and one item of metadata.
    pub fn write(
        (key, value): (&str, &str),
        entries: impl Iterator<Item = Entry>,
        invalid: impl Fn(String) -> Error,
    ) -> Result<Vec<u8>> {
        let mut end = 0_usize;
        let place = |entry: Entry| {
            let start = end;
            end = start.saturating_add(entry.bytes().try_into().unwrap_or(usize::MAX));
            let Entry { key, dtype, shape } = entry;
            (key, TensorInfo { dtype, shape, data_offsets: (start, end) })
        };
        let placed = entries.map(place).collect();
        let header = Metadata::new(Some([(key.into(), value.into())].into()), placed)
            .map_err(|error| invalid(error.to_string()))?;
        let mut text = serde_json::to_vec(&header).map_err(|error| invalid(error.to_string()))?;
        text.resize(text.len().next_multiple_of(LENGTH_BYTES), b' ');
        check_text_size("header", text.len() as u64)?;
        Ok([&(text.len() as u64).to_le_bytes(), &text[..]].concat())
    }
}
