//! The CPU backend.

pub(crate) mod backend;
mod cursor;
mod engine;
mod job;
mod kernels;
pub(crate) mod lent;
mod loops;
mod measure;
mod moves;
mod muon;
mod neighbours;
mod numbers;
mod pool;
mod prefetch;
mod reductions;
mod rows;
mod specialty;
mod step;
mod store;
mod swap;
#[cfg(test)]
mod tests;
mod updater;
mod vector;
