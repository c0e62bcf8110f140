//! Reading and writing a tensor's values as f32, whatever their format.

pub(crate) mod read;
pub(crate) mod write;
