//! Reading and writing a tensor's values as f32, whatever their format.

pub(crate) mod read;
pub(crate) mod values;
pub(crate) mod write;
