#![doc = include_str!("../../../docs/burn.md")]
#![warn(missing_docs)]

mod average;
mod config;
mod copies;
mod device;
mod emptied;
mod error;
mod fit;
mod fusion;
mod learner;
mod memory;
mod optimizer;
mod parameters;
mod roster;
mod unclaimed;

pub use config::FusedConfig;
pub use device::{attach, attach_setup};
pub use error::{Error, Refused};
/// The core, built for Burn's version of wgpu. Take rules and options from here.
pub use fusestep;
pub use learner::{for_learner, optimize};
pub use optimizer::FusedOptimizer;
