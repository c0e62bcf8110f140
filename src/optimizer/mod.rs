//! The public calls: everything that is the same on every backend.

pub(crate) mod blocking;
pub(crate) mod checkpoint;
pub(crate) mod engine;
pub(crate) mod handle;
pub(crate) mod memory;
pub(crate) mod run;
mod settings;
mod tensors;
pub(crate) mod transfer;
pub(crate) mod unmatched;
pub(crate) mod weights_file;
