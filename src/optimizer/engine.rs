//! What an optimizer asks of a backend.

use std::ops::Range;

use crate::error::{Error, Result};
use crate::model::description::{Description, TensorId};
use crate::model::layout::{Array, Span};
use crate::step::status::Status;

/// What every backend steps by.
#[derive(Clone, Debug)]
pub struct Setup {
    pub(crate) description: Description,
    pub(crate) frozen: Vec<bool>,
    pub(crate) column_rates: Vec<Option<Vec<f32>>>,
    /// The converter's notes in the last checkpoint loaded, which the next save passes on.
    pub(crate) origin: Option<serde_json::Value>,
    /// Whether a load has written some arrays, but not all.
    pub(crate) half_loaded: bool,
}

impl Setup {
    /// Every step and every save goes through this, so that a mix of two runs goes no further.
    pub(crate) fn whole(&self) -> Result<&Self> {
        match self.half_loaded {
            false => Ok(self),
            true => Err(Error::HalfLoaded("the last load failed midway".into())),
        }
    }
}

/// What a backend may have cached from a [`Setup`] that has since changed.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    /// Only rates and other numbers.
    Numbers,
    /// Which tensors take part, or which kernels they need.
    Work,
}

/// Holds the tensors and runs the steps. Arguments are already checked.
pub trait Engine {
    fn changed(&mut self, change: Change);
    fn step(&mut self, setup: &Setup) -> Result<()>;
    fn wait(&self) -> Result<()>;
    fn held_bytes(&self) -> u64;
    /// Whether `read` (or `write`) can reach the array, which matters for borrowed ones.
    fn check_access(
        &self,
        description: &Description,
        id: TensorId,
        array: Array,
        writes: bool,
    ) -> Result<()>;
    /// Hands the spans' bytes to `sink`, in order, in pieces that hold whole elements.
    fn read(
        &self,
        description: &Description,
        spans: &[Span],
        sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> impl Future<Output = Result<()>>;
    fn write(&mut self, description: &Description, span: &Span, bytes: &[u8]) -> Result<()>;
    fn read_status(&self) -> impl Future<Output = Result<Status>>;
    fn write_status(&mut self, status: &Status) -> Result<()>;
    fn read_counts(&self, tensors: Range<usize>) -> impl Future<Output = Result<Vec<u32>>>;
    fn write_counts(&mut self, first_tensor: usize, counts: &[u32]) -> Result<()>;
    fn write_mask(&mut self, id: TensorId, visible: Option<&[u32]>) -> Result<()>;
    /// `resize_rows`, with origins from the host.
    fn resize(
        &mut self,
        setup: &mut Setup,
        ids: &[TensorId],
        origins: &[u32],
    ) -> impl Future<Output = Result<()>>;
}

/// Where an [`Optimizer`](crate::Optimizer) runs: [`OnGpu`](crate::OnGpu) or
/// [`OnCpu`](crate::OnCpu). Use it as a bound in code that serves both.
pub trait Backend: Engine {}
