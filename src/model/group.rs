//! A rule with its formats.

use serde::{Deserialize, Serialize};

use super::precision::Precision;
use crate::check;
use crate::check::Checked;
use crate::rules::table::Rule;

/// A group of a [`Description`](crate::Description). The default is the first group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct GroupId(pub(crate) usize);

impl GroupId {
    /// The id of the group with that [number](Self::number).
    pub fn from_number(number: usize) -> Self {
        Self(number)
    }

    /// How many groups were added before it. Errors and checkpoints call it by this number.
    pub fn number(self) -> usize {
        self.0
    }
}

/// Tensors that share a rule, its options and their formats. Groups that differ only in
/// numbers share dispatches.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    /// The rule and its options.
    pub rule: Rule,
    /// The formats.
    pub precision: Precision,
}

impl Group {
    /// A group in f32.
    pub fn new(rule: impl Into<Rule>) -> Self {
        Self { rule: rule.into(), precision: Precision::default() }
    }

    /// The same group in other formats.
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    pub(crate) fn check(&self) -> Checked {
        self.rule.check()?;
        let (state, narrowest) = (self.precision.state, self.rule.narrowest());
        check::that(
            "precision.state",
            self.rule.supports(state),
            format_args!(
                "is {state}, which is not safe for {} with these options; use {narrowest}",
                self.rule.name()
            ),
        )
    }
}

impl<R: Into<Rule>> From<R> for Group {
    fn from(rule: R) -> Self {
        Self::new(rule)
    }
}
