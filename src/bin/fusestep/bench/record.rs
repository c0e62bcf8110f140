//! The result of one case, and a line of `--json`. `docs/command.md` explains each key.

use serde::Serialize;

use super::case::Case;
use super::workload::Listing;
use crate::device::Info;

/// wgpu does not tell the size of a cache. This is the largest that common GPUs and CPUs have.
pub const CACHE_BYTES: u64 = 128 << 20;

#[derive(Serialize)]
pub struct Record<'a> {
    #[serde(skip)]
    pub case: Case<'a>,
    pub rule: &'static str,
    pub mode: String,
    #[serde(flatten)]
    pub device: Info,
    pub shape: Option<String>,
    pub median_ms: f64,
    pub quartiles_ms: [f64; 2],
    pub samples: usize,
    pub steps_per_submit: u32,
    pub latency_ms: f64,
    pub host_ms: Option<f64>,
    pub gpu_ms: Option<f64>,
    pub ceiling_ms: f64,
    pub ceiling_kernel: String,
    pub ceiling_share: f64,
    pub params_per_s: f64,
    pub bytes_moved: u64,
    pub gb_per_s: f64,
    pub copy_gb_per_s: f64,
    pub gflop_per_s: Option<f64>,
    pub product_gflop_per_s: Option<f64>,
    pub bytes_touched: u64,
    pub fits_cache: bool,
    pub dispatches: usize,
    pub bytes_per_param: f64,
    #[serde(flatten)]
    pub workload: Listing<'a>,
}
