//! Ways to tell whether results are right.

pub(crate) mod compare;
pub(crate) mod reference;
pub mod replay;
pub mod verify;
