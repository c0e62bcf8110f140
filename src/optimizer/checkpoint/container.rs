//! The safetensors file around a checkpoint: its header, and the place of each array.

use std::io::{self, Write};
use std::ops::Range;

use crc32fast::Hasher;
use rustc_hash::FxHashMap;
use safetensors::Dtype;

use crate::error::{Error, Result};
use crate::files::header::{Entry, Header};
use crate::files::source::Source;

pub(super) const VERSION: u32 = 2;
const VERSION_KEY: &str = "fusestep_checkpoint";
/// Small enough to be still in the cache when it is written, after being summed.
const CHUNK: usize = 256 << 10;

pub(super) fn invalid(problem: impl ToString) -> Error {
    Error::InvalidCheckpoint(problem.to_string())
}

pub(super) fn check_version(version: u32) -> Result<()> {
    match version {
        0 => Err(invalid("its version is 0")),
        1..=VERSION => Ok(()),
        _ => Err(Error::NewerCheckpoint { version, known: VERSION }),
    }
}

impl Entry {
    pub fn checksum() -> Self {
        Self { key: "checksum".into(), dtype: Dtype::U8, shape: vec![size_of::<u32>()] }
    }
}

/// The start of a file that holds `entries` in this order.
pub(super) fn header(version: u32, entries: impl Iterator<Item = Entry>) -> Result<Vec<u8>> {
    Header::write((VERSION_KEY, &version.to_string()), entries, invalid)
}

/// The checksum of arrays, each given with the CRC of its bytes. It does not depend on their
/// order, so it still holds after another program has saved the same arrays.
pub(super) fn checksum<'a>(arrays: impl Iterator<Item = (&'a Entry, Hasher)>) -> u32 {
    arrays.fold(0, |total, (entry, mut sum)| {
        sum.update(entry.key.as_bytes());
        total.wrapping_add(sum.finalize())
    })
}

/// Streams a file: the header, the entries' bytes in order, and the checksum.
pub(super) struct Writer<W: Write> {
    out: io::BufWriter<W>,
    entries: Vec<Entry>,
    /// The CRC of each entry that has been started.
    sums: Vec<Hasher>,
    /// The bytes that the last started entry still needs.
    left: usize,
}

impl<W: Write> Writer<W> {
    pub fn start(out: W, entries: Vec<Entry>) -> Result<Self> {
        let header = header(VERSION, entries.iter().cloned().chain([Entry::checksum()]))?;
        let mut out = io::BufWriter::with_capacity(CHUNK, out);
        out.write_all(&header).map_err(write_failed)?;
        Ok(Self { out, entries, sums: Vec::new(), left: 0 })
    }

    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.left == 0 {
                self.left = self.entries[self.sums.len()].bytes() as usize;
                self.sums.push(Hasher::new());
            }
            let chunk;
            (chunk, bytes) = bytes.split_at(bytes.len().min(self.left).min(CHUNK));
            self.left -= chunk.len();
            self.sums.last_mut().expect("an entry has been started").update(chunk);
            self.out.write_all(chunk).map_err(write_failed)?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.sums.resize(self.entries.len(), Hasher::new());
        let checksum = checksum(self.entries.iter().zip(self.sums)).to_le_bytes();
        self.out.write_all(&checksum).and_then(|()| self.out.flush()).map_err(write_failed)
    }
}

fn write_failed(cause: io::Error) -> Error {
    Error::Io { what: "write the checkpoint".into(), cause }
}

/// An array of a file that is being read.
pub(super) struct Placed {
    pub entry: Entry,
    pub bytes: Range<u64>,
    /// The CRC of its bytes if it was read whole, and otherwise that of no bytes.
    pub sum: Hasher,
    found: bool,
}

/// A safetensors file of the right length, whose header has been read.
pub(super) struct Container<'a> {
    pub source: Box<dyn Source + 'a>,
    /// The CRC of all bytes before the first array.
    pub header_sum: Hasher,
    /// In the file's order.
    pub arrays: Vec<Placed>,
    /// Where each key is in `arrays`.
    slots: FxHashMap<String, usize>,
}

impl<'a> Container<'a> {
    pub fn new(source: Box<dyn Source + 'a>) -> Result<Self> {
        let header = Header::read(&*source, invalid)?;
        let mut header_sum = Hasher::new();
        header_sum.update(&header.bytes);
        // Programs that save a file again often drop the metadata, so it may be missing.
        if let Some(text) = header.metadata.get(VERSION_KEY) {
            check_version(text.parse().map_err(|_| invalid(format!("its version is {text:?}")))?)?;
        }
        let place = |(entry, bytes)| Placed { entry, bytes, sum: Hasher::new(), found: false };
        let arrays: Vec<_> = header.arrays.into_iter().map(place).collect();
        let slots = arrays.iter().map(|array| array.entry.key.clone()).zip(0..).collect();
        Ok(Self { source, header_sum, arrays, slots })
    }

    pub fn get(&self, key: &str) -> Option<&Placed> {
        self.slots.get(key).map(|&slot| &self.arrays[slot])
    }

    /// Where the entry is in `arrays`, if the file has it.
    pub fn find(&mut self, entry: &Entry) -> Result<Option<usize>> {
        let Entry { key, dtype, shape } = entry;
        let Some(&slot) = self.slots.get(key) else { return Ok(None) };
        let held = &self.arrays[slot].entry;
        if held != entry {
            return Err(invalid(format_args!(
                "its array {key:?} is {} {:?}, but must be {dtype} {shape:?}",
                held.dtype, held.shape
            )));
        }
        self.arrays[slot].found = true;
        Ok(Some(slot))
    }

    pub fn require(&mut self, entry: &Entry) -> Result<usize> {
        self.find(entry)?.ok_or_else(|| invalid(format_args!("it has no array {:?}", entry.key)))
    }

    /// Reads a small array, and keeps its CRC so that the checksum covers these very bytes.
    pub fn read_whole(&mut self, slot: usize) -> Result<Vec<u8>> {
        let array = &mut self.arrays[slot];
        let bytes = self.source.read(array.bytes.clone(), &mut Vec::new())?.to_vec();
        array.sum.update(&bytes);
        Ok(bytes)
    }

    /// Reads an entry of four bytes.
    pub fn read_word(&mut self, entry: &Entry) -> Result<u32> {
        let slot = self.require(entry)?;
        Ok(bytemuck::pod_read_unaligned(&self.read_whole(slot)?))
    }

    /// An array that was never asked for would be lost without a word.
    pub fn check_all_found(&self) -> Result<()> {
        match self.arrays.iter().find(|array| !array.found) {
            None => Ok(()),
            Some(array) => {
                Err(invalid(format_args!("its array {:?} belongs to no tensor", array.entry.key)))
            }
        }
    }
}
