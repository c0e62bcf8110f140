//! The adapter's promises, a module each. Run them with and without the feature `fusion`.

mod agreement;
mod checkpoints;
mod errors;
mod learner;
mod memory;
mod options;
mod parameters;
mod support;
mod transformer;
