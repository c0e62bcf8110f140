//! A fixed set of runs that shows whether a device gets every rule, feature, format and binding
//! right.
//!
//! ```no_run
//! use fusestep::{Gpu, verify};
//!
//! let gpu = Gpu::open()?;
//! for check in verify::checks() {
//!     let comparison = check.run_on(&gpu)?;
//!     assert!(comparison.passed(), "{}: {comparison}", check.name());
//! }
//! # Ok::<(), fusestep::Error>(())
//! ```

mod changes;
mod check;
mod list;
mod placement;
mod run;

pub use check::{Check, Gradients, Tensors};
pub use list::checks;
pub use placement::Placement;
