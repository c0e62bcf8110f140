//! Muon's iteration on the GPU. Twins: the files of `shaders/muon`.

pub(super) mod batches;
pub(super) mod iterations;
mod plain;
