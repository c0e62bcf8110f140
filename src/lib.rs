//! Fused, batched optimizer kernels in WGSL on wgpu, with a CPU twin.
//!
//! List groups and tensors in a [`Description`], make a [`GpuOptimizer`] or a [`CpuOptimizer`]
//! from it, and call [`step`](Optimizer::step):
//!
//! ```
//! use fusestep::{CpuOptimizer, Description, Sgd, Tensor};
//!
//! let mut description = Description::new(Sgd { lr: 0.5, ..Sgd::default() });
//! let bias = description.add_tensor(Tensor::new("bias", [2]));
//! let mut optimizer = CpuOptimizer::new(description)?;
//! optimizer.write_grads(bias, &[1.0, -2.0])?;
//! optimizer.step()?;
//! assert_eq!(optimizer.read_weights(bias)?, [-0.5, 1.0]);
//! # Ok::<(), fusestep::Error>(())
//! ```
//!
//! | To | See |
//! | --- | --- |
//! | choose a rule | [`Rule`] |
//! | clip, scale, schedule, average | [`StepOptions`] |
//! | use your own device, encoder and buffers | [`Gpu::from_device`], [`GpuOptimizer::record`], [`Storage`] |
//! | store fewer bytes | [`Precision`] |
//! | step only some rows | [`GpuOptimizer::bind_mask`], [`GpuOptimizer::resize_rows`] |
//! | save and resume | [`Checkpoint`] |
//! | check results | [`compare()`], [`verify`] |
//!
//! The manual is in the repository's `docs` folder.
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
mod simd;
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
pub use transfer::{State, TensorIds};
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

#[cfg(doctest)]
#[doc = include_str!("../docs/rules.md")]
mod rules_page {}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}
