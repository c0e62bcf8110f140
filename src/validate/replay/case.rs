//! A case that is ready to run.

use super::file;
use crate::model::description::Description;

/// A case whose keys, names, lengths and size have been checked.
#[derive(Debug)]
pub struct Case {
    pub(super) file: file::File,
    pub(super) description: Description,
}

impl Case {
    /// The case's sentence on its purpose.
    pub fn about(&self) -> Option<&str> {
        self.file.about.as_deref()
    }

    /// What to make the optimizer from.
    pub fn description(&self) -> Description {
        self.description.clone()
    }

    /// How many steps the case runs, with repeats.
    pub fn steps(&self) -> u64 {
        self.file.steps.iter().fold(0, |sum, step| sum.saturating_add(step.repeat))
    }
}
