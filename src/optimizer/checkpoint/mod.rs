//! Checkpoints: safetensors files that hold everything a run needs to go on.

pub(crate) mod container;
#[cfg(not(target_family = "wasm"))]
mod file;
pub(crate) mod load;
pub(crate) mod pairs;
pub(crate) mod pieces;
pub(crate) mod save;
pub(crate) mod saved;
pub(crate) mod schema;
pub(crate) mod settings;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod version_1;
