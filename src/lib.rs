//! Fused, batched optimizer kernels in WGSL on wgpu, with a CPU twin.
#![warn(missing_docs)]

mod check;
mod checkpoint;
mod compare;
mod control;
mod cpu;
mod description;
mod error;
mod formats;
mod gpu;
mod layout;
pub mod limits;
mod memory;
mod optimizer;
mod options;
pub mod replay;
mod rules;
mod schedule;
mod transfer;
pub mod verify;

pub use checkpoint::{Checkpoint, LoadOptions, Progress, SavedTensor, Weights};
pub use compare::{Comparison, Difference, Yardstick, compare, compare_async};
pub use control::Report;
pub use cpu::{CpuOptimizer, Element, Lent, OnCpu, Reference};
pub use description::{Description, Group, GroupId, Storage, Tensor, TensorId};
pub use error::{Error, Result};
pub use formats::{Format, Precision, Rounding, StateFormat};
pub use gpu::{BufferRange, Gpu, GpuOptimizer, KernelShape, OnGpu, PendingReport};
pub use layout::ArrayBytes;
pub use optimizer::{Backend, FRESH_ROW, Optimizer};
pub use options::{DynamicScale, LossScale, StepOptions};
pub use rules::*;
pub use schedule::{Decay, Schedule};
pub use transfer::State;
/// The versions of these crates that this one's interface uses.
pub use {half, wgpu};

#[cfg(doctest)]
#[doc = include_str!("../docs/browser.md")]
mod browser {}

#[cfg(doctest)]
#[doc = include_str!("../docs/validation.md")]
mod validation {}

#[cfg(doctest)]
#[doc = include_str!("../docs/checkpoints.md")]
mod checkpoints {}

#[cfg(doctest)]
#[doc = include_str!("../docs/integration.md")]
mod integration {}

#[cfg(doctest)]
#[doc = include_str!("../docs/precision.md")]
mod precision {}

#[cfg(doctest)]
#[doc = include_str!("../docs/rows.md")]
mod rows {}
