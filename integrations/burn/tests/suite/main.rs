//! The adapter's promises, a module each. Run them with and without the feature `fusion`.

mod agreement;
mod averages;
mod changing;
mod checkpoints;
#[path = "../../../../tests/suite/checkpoints/editing.rs"]
mod editing;
mod errors;
mod files;
mod learner;
mod memory;
mod muon;
mod options;
mod parameters;
mod support;
mod transformer;
