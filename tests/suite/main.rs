//! All integration tests, one module per promise.

mod support;
mod verification;
