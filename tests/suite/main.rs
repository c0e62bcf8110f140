//! All integration tests, one module per promise.

mod checkpoints;
#[cfg(feature = "cli")]
mod command;
mod replay;
mod support;
mod verification;
