//! Checkpoints at a path.

use std::path::Path;

use super::pairs::LoadOptions;
use super::saved::{Checkpoint, Weights};
use crate::error::{Error, Result};
use crate::files::open::OpenFile;
use crate::files::replace::replace;
use crate::optimizer::engine::Backend;
use crate::optimizer::handle::Optimizer;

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
        replace(path.as_ref(), |file| self.save_to(file, weights))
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
