//! Checkpoints at a path: mapped to be read, and replaced atomically.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::{Checkpoint, LoadOptions, Weights};
use crate::{Backend, Error, Optimizer, Result};

const PARTIAL_SUFFIX: &str = ".partial";

impl Checkpoint<'static> {
    /// Maps the file and checks it. Another file may be saved to the path while this is open, but
    /// nothing may rewrite or shorten the file in place.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let map = || {
            check_regular(&fs::metadata(path)?)?;
            // SAFETY: the mapping is read-only, and a save replaces the file instead of changing
            // it. Reading it into memory instead would double what a load needs.
            unsafe { memmap2::Mmap::map(&File::open(path)?) }
        };
        Self::from_bytes(
            map().map_err(|cause| Error::Io { what: format!("read {path:?}"), cause })?,
        )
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
        match self.save_to(replacement.partial.as_file(), weights) {
            Ok(()) => replacement.finish().map_err(failed),
            Err(Error::Io { cause, .. }) => Err(failed(cause)),
            Err(error) => Err(error),
        }
    }

    /// Continues exactly from the checkpoint at `path`, or fails and changes nothing. For other
    /// ways to load, see [`load_from`](Self::load_from).
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.load_from(&Checkpoint::open(path)?, LoadOptions::default())
    }
}

/// Opening a pipe would wait for ever, and replacing a device would break it.
fn check_regular(metadata: &fs::Metadata) -> io::Result<()> {
    if metadata.is_file() {
        return Ok(());
    }
    Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file"))
}

/// A file that is written beside its target, and locked until it takes the target's place.
struct Replacement {
    partial: tempfile::NamedTempFile,
    target: PathBuf,
}

impl Replacement {
    fn start(path: &Path) -> io::Result<Self> {
        let previous = match fs::metadata(path) {
            Ok(metadata) => check_regular(&metadata).map(|()| Some(metadata.permissions()))?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        // A link keeps pointing where it did, even to a file that is not there yet. A loop of
        // links has failed above.
        let mut target = std::path::absolute(path)?;
        while let Ok(next) = fs::read_link(&target) {
            target = folder(&target).join(next);
        }
        // A hash, because the name itself may leave no room for more.
        let name = target.file_name().unwrap_or_default().as_encoded_bytes();
        let prefix = format!(".fusestep-{:08x}-", crc32fast::hash(name));
        remove_abandoned(folder(&target), &prefix);

        // Unlike a temporary file's, a new checkpoint's permissions follow the umask.
        let partial = tempfile::Builder::new()
            .prefix(&prefix)
            .suffix(PARTIAL_SUFFIX)
            .make_in(folder(&target), |path| File::create_new(path))?;
        // Where files cannot be locked, abandoned ones are never removed either.
        let _ = partial.as_file().try_lock();
        if let Some(permissions) = previous {
            // Some file systems have no permissions to set.
            let _ = partial.as_file().set_permissions(permissions);
        }
        Ok(Self { partial, target })
    }

    fn finish(self) -> io::Result<()> {
        self.partial.as_file().sync_all()?;
        self.partial.persist(&self.target)?;
        // The new name is on the disk only once its folder is.
        if cfg!(unix) { File::open(folder(&self.target))?.sync_all() } else { Ok(()) }
    }
}

fn folder(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Saves that were killed leave files that would fill the disk. A living save holds its lock.
fn remove_abandoned(folder: &Path, prefix: &str) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let is_partial = |name: &str| name.starts_with(prefix) && name.ends_with(PARTIAL_SUFFIX);
        if entry.file_name().to_str().is_some_and(is_partial)
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok())
        {
            // The save can succeed without this.
            let _ = fs::remove_file(entry.path());
        }
    }
}
