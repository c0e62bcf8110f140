//! Runs a recorded case: a JSON file with starting weights, each step's gradients and the results
//! to expect. `docs/cases.md` has the format.
//!
//! ```
//! use fusestep::{CpuOptimizer, replay::Case};
//!
//! let case = Case::parse(br#"{
//!     "optimizer": {"rule": "sgd", "lr": 0.5},
//!     "tensors": [{"name": "w", "values": [1, 1]}],
//!     "steps": [{"grads": {"w": [1, -2]}, "repeat": 2}],
//!     "expect": {"w": [0, 3]}
//! }"#)?;
//! let mut optimizer = CpuOptimizer::new(case.description())?;
//! case.write_weights(&mut optimizer)?;
//! let outcome = case.run(&mut optimizer)?;
//! assert!(outcome.passed(), "{outcome}");
//! # Ok::<(), fusestep::Error>(())
//! ```

mod case;
mod file;
mod outcome;
mod parse;
mod run;
mod tolerance;

pub use case::Case;
pub use outcome::{Mismatch, Outcome};
