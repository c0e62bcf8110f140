#![doc = include_str!("../../../docs/burn.md")]
#![warn(missing_docs)]

mod config;
mod device;
mod error;
mod fusion;
mod learner;
mod memory;
mod optimizer;
mod parameters;
mod roster;

pub use config::FusedConfig;
pub use device::{attach, attach_setup};
pub use error::{Error, Refused};
/// The core, built for Burn's version of wgpu. Take rules and options from here.
pub use fusestep;
pub use learner::{for_learner, optimize};
pub use optimizer::FusedOptimizer;
