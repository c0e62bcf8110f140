//! The GPU backend.

/// The text of these files in `shaders/`, one after another.
macro_rules! files {
    ($($name:literal),*) => {
        concat!($(include_str!(concat!("../../shaders/", $name, ".wgsl")), "\n"),*)
    };
}

pub(crate) mod arrays;
pub(crate) mod backend;
pub(crate) mod batch;
pub(crate) mod control;
pub(crate) mod convert;
pub(crate) mod copy;
pub(crate) mod device;
pub(crate) mod engine;
pub(crate) mod faults;
pub(crate) mod gather;
pub(crate) mod guest;
pub(crate) mod missing;
pub(crate) mod moves;
pub(crate) mod muon;
pub(crate) mod parts;
pub(crate) mod pending;
pub(crate) mod pipelines;
pub(crate) mod plan;
pub(crate) mod pool;
pub(crate) mod program;
pub(crate) mod range;
pub(crate) mod record;
pub(crate) mod scratch;
pub(crate) mod settings;
pub(crate) mod shader;
pub(crate) mod shape;
pub(crate) mod store;
pub(crate) mod table;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod variant;
