//! All integration tests, one module per promise.

mod replay;
mod support;
mod verification;
