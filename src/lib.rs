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
//! | add, remove or watch tensors | [`Optimizer::add_tensor`], [`Optimizer::remove_tensors`], [`Statistics`] |
//! | save and resume | [`Checkpoint`] |
//! | start from a `model.safetensors`, and export one | [`WeightsFile`], [`ExportOptions`] |
//! | check results | [`compare()`], [`verify`] |
//!
//! The manual is in the repository's `docs` folder.
#![warn(missing_docs)]

// Each of these uses only those before it. `tests/suite/architecture.rs` holds them to that.
mod error;

mod check;
pub mod limits;

mod math;

mod formats;

mod files;

mod rules;

mod model;

mod step;

mod optimizer;

mod cpu;
mod gpu;

mod validate;

pub use cpu::backend::{CpuOptimizer, OnCpu};
pub use cpu::lent::{Element, Lent};
pub use error::{Error, Result};
pub use files::source::Source;
pub use formats::format::{Format, StateFormat};
pub use gpu::backend::{GpuOptimizer, OnGpu};
pub use gpu::device::Gpu;
pub use gpu::pending::PendingReport;
pub use gpu::range::BufferRange;
pub use gpu::shape::KernelShape;
pub use model::description::Description;
pub use model::group::{Group, GroupId};
pub use model::layout::ArrayBytes;
pub use model::options::{DynamicScale, LossScale, StepOptions};
pub use model::precision::{Precision, Rounding};
pub use model::schedule::{Decay, Schedule};
pub use model::segments::{Restarts, Segment, Segments};
pub use model::tensor::{Storage, Tensor, TensorId};
pub use optimizer::checkpoint::pairs::LoadOptions;
pub use optimizer::checkpoint::saved::{Checkpoint, SavedTensor, Weights};
pub use optimizer::checkpoint::schema::Progress;
pub use optimizer::engine::{Backend, FRESH_ROW};
pub use optimizer::handle::Optimizer;
pub use optimizer::transfer::values::{State, TensorIds};
pub use optimizer::unmatched::Unmatched;
pub use optimizer::weights_file::export::ExportOptions;
pub use optimizer::weights_file::file::{StoredTensor, WeightsFile};
pub use rules::iteration::AdjustLr;
pub use rules::table::*;
pub use step::statistics::{Norms, Statistics};
pub use step::status::Report;
pub use validate::compare::arrays::{Tolerance, compare_arrays};
pub use validate::compare::comparison::{Comparison, Difference, Yardstick};
pub use validate::compare::optimizers::{compare, compare_async};
pub use validate::reference::backend::{InF64, Reference};
pub use validate::{replay, verify};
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
#[doc = include_str!("../docs/fine-tuning.md")]
mod fine_tuning {}

#[cfg(doctest)]
#[doc = include_str!("../docs/integration.md")]
mod integration {}

#[cfg(doctest)]
#[doc = include_str!("../docs/muon.md")]
mod muon {}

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
#[doc = include_str!("../docs/schedules.md")]
mod schedules {}

#[cfg(doctest)]
#[doc = include_str!("../docs/weights.md")]
mod weights {}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}
