//! The safetensors file around a checkpoint: header, version and checksum.

use std::io::{self, Write};
use std::ops::Range;

use rayon::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::{Error, Result, limits};

pub(super) const VERSION: u32 = 1;
const VERSION_KEY: &str = "fusestep_checkpoint";
const CHECKSUM_KEY: &str = "checksum";
const CHECKSUM_BYTES: usize = 4;
const LENGTH_BYTES: usize = 8;
/// Small enough to be still in the cache when it is written, after being summed.
const CHUNK: usize = 256 << 10;

pub(super) fn invalid(problem: impl ToString) -> Error {
    Error::InvalidCheckpoint(problem.to_string())
}

pub(super) fn check_text_size(what: &str, bytes: u64) -> Result<()> {
    limits::check(bytes, limits::MAX_CHECKPOINT_HEADER_BYTES, || {
        format!("a checkpoint {what} of {bytes} bytes")
    })
}

/// An array's line in the header.
#[derive(Debug)]
pub(super) struct Entry {
    pub key: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

/// Streams a file: the header, the entries' bytes in order, and the checksum.
pub(super) struct Writer<W: Write> {
    out: io::BufWriter<W>,
    checksum: crc32fast::Hasher,
}

impl<W: Write> Writer<W> {
    pub fn start(out: W, entries: impl Iterator<Item = Entry>) -> Result<Self> {
        let checksum =
            Entry { key: CHECKSUM_KEY.into(), dtype: Dtype::U8, shape: vec![CHECKSUM_BYTES] };
        let mut end = 0_usize;
        let place = |Entry { key, dtype, shape }| {
            let start = end;
            let bytes = shape.iter().fold(dtype.bitsize() / 8, |n, &size| n.saturating_mul(size));
            end = start.saturating_add(bytes);
            (key, TensorInfo { dtype, shape, data_offsets: (start, end) })
        };
        let placed = entries.chain([checksum]).map(place).collect();
        let version = [(VERSION_KEY.into(), VERSION.to_string())].into();
        let metadata = Metadata::new(Some(version), placed).map_err(invalid)?;
        let mut header = serde_json::to_vec(&metadata).map_err(invalid)?;
        header.resize(header.len().next_multiple_of(LENGTH_BYTES), b' ');
        check_text_size("header", header.len() as u64)?;

        let out = io::BufWriter::with_capacity(CHUNK, out);
        let mut writer = Self { out, checksum: crc32fast::Hasher::new() };
        writer.write(&(header.len() as u64).to_le_bytes())?;
        writer.write(&header)?;
        Ok(writer)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        bytes.chunks(CHUNK).try_for_each(|chunk| {
            self.checksum.update(chunk);
            self.out.write_all(chunk).map_err(write_failed)
        })
    }

    pub fn finish(mut self) -> Result<()> {
        let checksum = self.checksum.finalize().to_le_bytes();
        self.out.write_all(&checksum).and_then(|()| self.out.flush()).map_err(write_failed)
    }
}

fn write_failed(cause: io::Error) -> Error {
    Error::Io { what: "write the checkpoint".into(), cause }
}

/// The header of a file whose length, version and checksum are right.
pub(super) struct Index {
    pub version: u32,
    metadata: Metadata,
    body_start: usize,
    entries_found: usize,
}

impl Index {
    pub fn read(file: &[u8]) -> Result<Self> {
        let truncated = |needed: u64| {
            invalid(format_args!("it is truncated: {} of at least {needed} bytes", file.len()))
        };
        let (length, rest) = file.split_first_chunk().ok_or_else(|| truncated(8))?;
        if rest.first().is_some_and(|&first| first != b'{') {
            return Err(invalid("it is not a safetensors file"));
        }
        let length = u64::from_le_bytes(*length);
        check_text_size("header", length)?;
        let body_start = LENGTH_BYTES + length as usize;
        let header = rest.get(..length as usize).ok_or_else(|| truncated(body_start as u64))?;
        let metadata: Metadata = serde_json::from_slice(header)
            .map_err(|error| invalid(format_args!("its header is corrupted: {error}")))?;
        let version = read_version(&metadata)?;

        let expected = (metadata.data_len() as u64).saturating_add(body_start as u64);
        match (file.len() as u64).checked_sub(expected) {
            None => return Err(truncated(expected)),
            Some(0) => {}
            Some(extra) => return Err(invalid(format_args!("{extra} bytes follow its end"))),
        }
        let mut index = Self { version, metadata, body_start, entries_found: 0 };
        let shape = vec![CHECKSUM_BYTES];
        let stored = index.require(&Entry { key: CHECKSUM_KEY.into(), dtype: Dtype::U8, shape })?;
        if checksum([&file[..stored.start], &file[stored.end..]]).to_le_bytes() != file[stored] {
            return Err(invalid("it is corrupted: the checksum does not match"));
        }
        Ok(index)
    }

    pub fn shape(&self, key: &str) -> Option<&[usize]> {
        self.metadata.info(key).map(|info| &info.shape[..])
    }

    /// Where the entry's bytes are in the file, if it has them.
    pub fn find(&mut self, entry: &Entry) -> Result<Option<Range<usize>>> {
        let Entry { key, dtype, shape } = entry;
        let Some(info) = self.metadata.info(key) else { return Ok(None) };
        if (&info.dtype, &info.shape) != (dtype, shape) {
            return Err(invalid(format_args!(
                "its array {key:?} is {} {:?}, but must be {dtype} {shape:?}",
                info.dtype, info.shape
            )));
        }
        self.entries_found += 1;
        Ok(Some(self.body_start + info.data_offsets.0..self.body_start + info.data_offsets.1))
    }

    pub fn require(&mut self, entry: &Entry) -> Result<Range<usize>> {
        self.find(entry)?.ok_or_else(|| invalid(format_args!("it has no array {:?}", entry.key)))
    }

    /// An array that was never asked for would be lost without a word.
    pub fn check_all_found(&self) -> Result<()> {
        match self.metadata.tensors().len() - self.entries_found {
            0 => Ok(()),
            unknown => Err(invalid(format_args!("{unknown} of its arrays belong to no tensor"))),
        }
    }
}

fn read_version(metadata: &Metadata) -> Result<u32> {
    let text = metadata.metadata().as_ref().and_then(|map| map.get(VERSION_KEY));
    let text = text.ok_or_else(|| {
        invalid(format_args!("it is a safetensors file without the `{VERSION_KEY}` version"))
    })?;
    match text.parse() {
        Ok(version @ 1..=VERSION) => Ok(version),
        Ok(version) if version > VERSION => Err(Error::NewerCheckpoint { version, known: VERSION }),
        _ => Err(invalid(format_args!("its version is {text:?}"))),
    }
}

fn checksum(parts: [&[u8]; 2]) -> u32 {
    let sum = |chunk: &[u8]| {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(chunk);
        hasher
    };
    let join = |mut left: crc32fast::Hasher, right| {
        left.combine(&right);
        left
    };
    let chunks = parts.into_par_iter().flat_map(|part| part.par_chunks(16 * CHUNK));
    chunks.map(sum).reduce(crc32fast::Hasher::new, join).finalize()
}
