//! The CPU backend.

pub(crate) mod backend;
pub(crate) mod history;
pub(crate) mod job;
pub(crate) mod lent;
pub(crate) mod measure;
pub(crate) mod mode;
pub(crate) mod pass;
pub(crate) mod prefetch;
pub(crate) mod reference;
pub(crate) mod rows;
pub(crate) mod step;
pub(crate) mod store;
pub(crate) mod sweep;
pub(crate) mod task;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod tile;
pub(crate) mod vector;
