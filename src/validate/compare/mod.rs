//! Checks weights and state against the f64 reference.

pub(crate) mod arrays;
pub(crate) mod comparison;
pub(crate) mod optimizers;
pub(super) mod tolerance;
