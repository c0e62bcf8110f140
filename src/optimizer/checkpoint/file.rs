//! Checkpoints at a path.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::pairs::LoadOptions;
use super::pieces;
use super::replace::{Replacement, check_regular};
use super::saved::{Checkpoint, Weights};
use super::source::Source;
use crate::error::{Error, Result};
use crate::optimizer::engine::Backend;
use crate::optimizer::handle::Optimizer;

/// A file that is read on demand. It is not mapped, because a mapping kills the process when
/// another program shortens the file.
struct OpenFile {
    file: File,
    path: PathBuf,
    size: u64,
}

fn read_failed(path: &Path, cause: io::Error) -> Error {
    Error::Io { what: format!("read {path:?}"), cause }
}

impl OpenFile {
    fn new(path: &Path) -> Result<Self> {
        let open = || {
            check_regular(&fs::metadata(path)?)?;
            let file = File::open(path)?;
            Ok(Self { size: file.metadata()?.len(), file, path: path.into() })
        };
        open().map_err(|cause| read_failed(path, cause))
    }
}

impl Source for OpenFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn can_change(&self) -> bool {
        true
    }

    fn read<'a>(&'a self, range: Range<u64>, buffer: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        let len = (range.end - range.start) as usize;
        buffer.resize(len.max(buffer.len()), 0);
        match read_exact_at(&self.file, &mut buffer[..len], range.start) {
            Ok(()) => Ok(&buffer[..len]),
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Err(pieces::changed()),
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

impl Checkpoint<'static> {
    /// Checks the file, and keeps it open to read the arrays when they are needed. A save to the
    /// same path does not disturb that. If the file is rewritten in place, reading them fails.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::unverified(OpenFile::new(path.as_ref())?)?.verified()
    }
}

impl<B: Backend> Optimizer<B> {
    /// Saves a checkpoint with the weights that the optimizer owns. Whatever happens meanwhile,
    /// `path` holds the previous file or the new one, and on success that is on the disk. Submit
    /// recorded steps first.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, Weights::default())
    }

    /// [`save`](Self::save) with a choice of weights.
    pub fn save_with(&self, path: impl AsRef<Path>, weights: Weights) -> Result<()> {
        let path = path.as_ref();
        let failed = |cause| Error::Io { what: format!("write {path:?}"), cause };
        let replacement = Replacement::start(path).map_err(failed)?;
        match self.save_to(replacement.file(), weights) {
            Ok(()) => replacement.finish().map_err(failed),
            Err(Error::Io { cause, .. }) => Err(failed(cause)),
            Err(error) => Err(error),
        }
    }

    /// Continues exactly from the checkpoint at `path`, or fails and changes nothing. For other
    /// ways to load, see [`load_from`](Self::load_from).
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        // The load verifies the checksum while it checks the values, which saves reading it all.
        let checkpoint = Checkpoint::unverified(OpenFile::new(path.as_ref())?)?;
        match self.load_from(&checkpoint, LoadOptions::default()) {
            // Damage can look like a mismatch, and is then the better explanation.
            Err(error @ (Error::CheckpointMismatch { .. } | Error::InvalidOption { .. })) => {
                checkpoint.verified().and(Err(error))
            }
            outcome => outcome,
        }
    }
}
