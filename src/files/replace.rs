//! Replaces a file atomically, whoever else is reading or replacing it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::error::{Error, Result};

const PARTIAL_SUFFIX: &str = ".partial";

/// Opening a pipe would wait for ever, and replacing a device would break it.
pub(super) fn check_regular(metadata: &fs::Metadata) -> io::Result<()> {
    if metadata.is_file() {
        return Ok(());
    }
    Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file"))
}

/// Puts what `write` writes in the place of `path`. Whatever happens meanwhile, `path` holds the
/// previous file or the new one, and on success that is on the disk.
pub(crate) fn replace(path: &Path, write: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let failed = |cause| Error::Io { what: format!("write {path:?}"), cause };
    let replacement = Replacement::start(path).map_err(failed)?;
    match write(replacement.file()) {
        Ok(()) => replacement.finish().map_err(failed),
        // `write` does not know the path. It may also have failed to read another file.
        Err(Error::Io { what, cause }) if what.starts_with("write") => Err(failed(cause)),
        Err(error) => Err(error),
    }
}

/// A file that is written beside its target, and locked until it takes the target's place.
struct Replacement {
    partial: NamedTempFile,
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

        let partial = create_locked(folder(&target), &prefix)?;
        if let Some(permissions) = previous {
            // Some file systems have no permissions to set.
            let _ = partial.as_file().set_permissions(permissions);
        }
        Ok(Self { partial, target })
    }

    fn file(&self) -> &File {
        self.partial.as_file()
    }

    fn finish(mut self) -> io::Result<()> {
        self.file().sync_all()?;
        // On Windows this replaces a file that is open, which `persist` cannot.
        fs::rename(self.partial.path(), &self.target)?;
        self.partial.disable_cleanup(true);
        // On Windows the lock also keeps readers out.
        drop(self.partial);
        // The new name is on the disk only once its folder is.
        if cfg!(unix) { File::open(folder(&self.target))?.sync_all() } else { Ok(()) }
    }
}

fn folder(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn create_locked(folder: &Path, prefix: &str) -> io::Result<NamedTempFile> {
    loop {
        // Unlike a temporary file's, the new file's permissions follow the umask.
        let partial = tempfile::Builder::new()
            .prefix(prefix)
            .suffix(PARTIAL_SUFFIX)
            .make_in(folder, |path| File::create_new(path))?;
        // Where files cannot be locked, abandoned ones are never removed either.
        let _ = partial.as_file().lock();
        // Before it was locked, another save may have taken it for abandoned.
        if partial.path().try_exists()? {
            return Ok(partial);
        }
    }
}

/// Saves that were killed leave files that would fill the disk. A living save holds its lock.
fn remove_abandoned(folder: &Path, prefix: &str) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let is_partial = |name: &str| name.starts_with(prefix) && name.ends_with(PARTIAL_SUFFIX);
        if entry.file_name().to_str().is_some_and(is_partial)
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(file) = File::open(entry.path())
            && file.try_lock().is_ok()
        {
            // The lock is held until the file is gone. The save can succeed even if it stays.
            let _ = fs::remove_file(entry.path());
        }
    }
}
