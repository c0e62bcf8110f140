//! How values are stored. Each codec has a twin of the same name in `shaders/formats`.

pub(crate) mod bf16;
pub(crate) mod blocks;
pub(crate) mod f16;
pub(crate) mod format;
pub(crate) mod int8;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod weights;
