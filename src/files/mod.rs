//! What checkpoints and weights files share: reading bytes, safetensors headers, and replacing a file.

pub(crate) mod header;
#[cfg(not(target_family = "wasm"))]
pub(crate) mod open;
pub(crate) mod parallel;
#[cfg(not(target_family = "wasm"))]
pub(crate) mod replace;
pub(crate) mod source;
