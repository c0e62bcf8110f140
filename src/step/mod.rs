//! What a step measures and decides, and how its kernels are configured, on either backend.

pub(crate) mod config;
pub(crate) mod statistics;
pub(crate) mod status;
pub(crate) mod totals;
