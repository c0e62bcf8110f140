// All integration tests, one module per promise. The package for wgpu 30 includes this file, which
// therefore cannot have inner attributes.

mod architecture;
#[cfg(feature = "cli")]
mod bench;
mod borrowing;
mod buffers;
mod changing;
mod checkpoints;
#[cfg(feature = "cli")]
mod command;
mod compact;
mod errors;
mod evaluation;
mod faults;
mod guest;
mod layouts;
mod muon;
mod reading;
mod reductions;
mod replay;
mod rows;
mod rules;
mod runs;
mod schedules;
mod sequences;
mod support;
mod training;
mod verification;
mod weights;
