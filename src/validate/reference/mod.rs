//! The judge of the other backends: plain loops over vectors of f64. Of their arithmetic it shares
//! only each rule's equations and the schedule's formula, so it can catch their faults.

pub(crate) mod backend;
mod engine;
pub(crate) mod history;
mod muon;
mod step;
mod update;
