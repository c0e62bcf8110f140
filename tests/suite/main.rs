//! All integration tests, one module per promise.

mod checkpoints;
mod replay;
mod support;
mod verification;
