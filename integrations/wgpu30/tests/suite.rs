//! The main package's integration tests, on wgpu 30. Those of the command are left out.

extern crate fusestep_wgpu30 as fusestep;

include!("../../../tests/suite/main.rs");
