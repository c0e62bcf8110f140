//! Muon's iteration on the CPU.

pub(super) mod matrices;
#[cfg(feature = "cpu-muon")]
mod products;
