//! The GPU backend.

pub(crate) mod backend;
pub(crate) mod batch;
pub(crate) mod copy;
pub(crate) mod device;
pub(crate) mod faults;
pub(crate) mod guest;
pub(crate) mod missing;
pub(crate) mod pipelines;
pub(crate) mod plan;
pub(crate) mod range;
pub(crate) mod record;
pub(crate) mod resize;
pub(crate) mod shader;
pub(crate) mod store;
pub(crate) mod table;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod variant;
