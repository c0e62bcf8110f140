//! Reads a file at a path.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::replace::check_regular;
use super::source::{Source, changed};
use crate::error::{Error, Result};

/// What shows that a file has been written to.
#[derive(PartialEq)]
struct Stamp {
    size: u64,
    modified: Option<SystemTime>,
}

impl Stamp {
    fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self { size: metadata.len(), modified: metadata.modified().ok() })
    }
}

/// A file that is read on demand. It is not mapped, because a mapping kills the process when
/// another program shortens the file.
pub(crate) struct OpenFile {
    file: File,
    path: PathBuf,
    /// When it was opened.
    stamp: Stamp,
}

pub(crate) fn read_failed(path: &Path, cause: io::Error) -> Error {
    Error::Io { what: format!("read {path:?}"), cause }
}

impl OpenFile {
    pub fn new(path: &Path) -> Result<Self> {
        let open = || {
            check_regular(&fs::metadata(path)?)?;
            let file = File::open(path)?;
            Ok(Self { stamp: Stamp::of(&file)?, file, path: path.into() })
        };
        open().map_err(|cause| read_failed(path, cause))
    }

    fn changed(&self) -> Error {
        changed(format!("read {:?}", self.path))
    }
}

impl Source for OpenFile {
    fn size(&self) -> u64 {
        self.stamp.size
    }

    fn can_change(&self) -> bool {
        true
    }

    fn check_unchanged(&self) -> Result<()> {
        let stamp = Stamp::of(&self.file).map_err(|cause| read_failed(&self.path, cause))?;
        if stamp == self.stamp { Ok(()) } else { Err(self.changed()) }
    }

    fn read<'a>(&'a self, range: Range<u64>, buffer: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        let len = (range.end - range.start) as usize;
        buffer.resize(len.max(buffer.len()), 0);
        match read_exact_at(&self.file, &mut buffer[..len], range.start) {
            Ok(()) => Ok(&buffer[..len]),
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Err(self.changed()),
            Err(cause) => Err(read_failed(&self.path, cause)),
        }
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
    while !buffer.is_empty() {
        match std::os::windows::fs::FileExt::seek_read(file, buffer, offset)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => (buffer, offset) = (&mut buffer[read..], offset + read as u64),
        }
    }
    Ok(())
}
