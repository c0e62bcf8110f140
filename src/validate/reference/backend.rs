//! What the reference holds, and the calls that only it has.

use rustc_hash::FxHashMap;

use super::history::History;
use crate::error::Result;
use crate::model::description::Description;
use crate::model::group::GroupId;
use crate::model::layout::PerArray;
use crate::model::precision::Precision;
use crate::model::tensor::TensorId;
use crate::optimizer::blocking::block_on;
use crate::optimizer::handle::Optimizer;
use crate::rules::declaration::MAX_RUNNING;
use crate::step::status::Status;

/// The same rules in f64, to [`compare`](crate::compare) other optimizers against.
pub type Reference = Optimizer<InF64>;

/// The backend of [`Reference`].
#[derive(Debug)]
pub struct InF64 {
    pub(super) status: Status,
    /// The formats that each group was described with. Its weights stop where they would in those.
    pub(super) given: FxHashMap<GroupId, Precision>,
}

/// One tensor in the reference.
#[derive(Default)]
pub struct Vectors {
    /// Those that it lacks are empty.
    pub(super) arrays: PerArray<Vec<f64>>,
    pub(super) step: u32,
    pub(super) running: [f64; MAX_RUNNING],
    pub(super) norms: Option<[f64; 3]>,
    pub(super) mask: Option<Vec<u32>>,
    pub(crate) history: History,
}

impl std::fmt::Debug for Vectors {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Vectors").field("step", &self.step).finish_non_exhaustive()
    }
}

impl Reference {
    /// The reference for `description`. It owns every tensor, and keeps weights and state in
    /// f64 whatever their formats; gradients are rounded as described.
    pub fn new(description: Description) -> Result<Self> {
        description.check()?;
        let status = Status::new(&description.options);
        Self::start(description, InF64 { status, given: FxHashMap::default() })
    }

    /// As [`CpuOptimizer::resize_rows`](crate::CpuOptimizer::resize_rows).
    pub fn resize_rows(&mut self, ids: &[TensorId], origins: &[u32]) -> Result<()> {
        block_on(self.resize_from_host(ids, origins))
    }
}
