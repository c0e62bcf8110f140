//! Weights alone, in the ordinary safetensors files that other programs read and write.

#[cfg(not(target_family = "wasm"))]
mod disk;
pub(crate) mod export;
pub(crate) mod file;
mod floats;
mod load;
mod names;
mod parts;
#[cfg(test)]
mod tests;
