//! What to optimize: groups, tensors, options, and the arrays that follow from them.

pub(crate) mod coded_state;
pub(crate) mod description;
pub(crate) mod group;
pub(crate) mod layout;
pub(crate) mod options;
pub(crate) mod precision;
pub(crate) mod schedule;
pub(crate) mod segments;
pub(crate) mod tensor;
