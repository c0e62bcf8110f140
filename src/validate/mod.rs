//! Ways to tell whether results are right.

pub(crate) mod compare;
pub mod replay;
pub mod verify;
