//! What the CPU backend holds, and the calls that only it has.

use fearless_simd::Level;

use super::lent::Lent;
use super::store::Store;
use crate::error::Result;
use crate::model::description::Description;
use crate::model::tensor::TensorId;
use crate::optimizer::blocking::block_on;
use crate::optimizer::engine::Engine;
use crate::optimizer::handle::Optimizer;
use crate::optimizer::run::Swap;
use crate::step::status::{Report, Status};

/// An optimizer in host memory, on rayon's threads and the widest SIMD that the CPU has.
pub type CpuOptimizer = Optimizer<OnCpu>;

/// The backend of [`CpuOptimizer`].
#[derive(Debug)]
pub struct OnCpu {
    pub(super) store: Store,
    pub(super) status: Status,
    /// The instruction set.
    pub(super) level: Level,
}

impl CpuOptimizer {
    /// Checks the description and allocates the tensors. The first step allocates their state.
    pub fn new(description: Description) -> Result<Self> {
        description.check()?;
        let status = Status::new(&description.options);
        Self::start(description, OnCpu { store: Store::default(), status, level: Level::new() })
    }

    /// A step in which borrowed tensors are updated in place. One that is not listed has no
    /// gradient in this step. An owned tensor may be listed too, for its mask.
    ///
    /// ```
    /// use fusestep::{CpuOptimizer, Description, Lent, Sgd, Storage, Tensor};
    ///
    /// let mut description = Description::new(Sgd { lr: 0.5, ..Sgd::default() });
    /// let id = description.add_tensor(Tensor::new("w", [2]).storage(Storage::Borrowed));
    /// let mut optimizer = CpuOptimizer::new(description)?;
    /// let (mut weights, mut grads) = ([1.0_f32, 2.0], [2.0_f32, 2.0]);
    /// optimizer.step_lent([Lent::new(id).weights(&mut weights).grads(&mut grads)])?;
    /// assert_eq!(weights, [0.0, 1.0]);
    /// # Ok::<(), fusestep::Error>(())
    /// ```
    pub fn step_lent<'a>(&mut self, lent: impl IntoIterator<Item = Lent<'a>>) -> Result<Report> {
        self.step_with("step", |backend, run| backend.step_lent(run, lent.into_iter().collect()))?;
        self.report()
    }

    /// [`swap_in_average`](Self::swap_in_average) where weights are borrowed. Lend them all.
    pub fn swap_in_average_lent<'a>(
        &mut self,
        lent: impl IntoIterator<Item = Lent<'a>>,
    ) -> Result<()> {
        self.swap_lent(Swap::Average, lent.into_iter().collect())
    }

    /// [`swap_in_evaluation_weights`](Self::swap_in_evaluation_weights) where weights are borrowed.
    /// Lend them all.
    pub fn swap_in_evaluation_weights_lent<'a>(
        &mut self,
        lent: impl IntoIterator<Item = Lent<'a>>,
    ) -> Result<()> {
        self.swap_lent(Swap::Evaluation, lent.into_iter().collect())
    }

    /// [`swap_back`](Self::swap_back) where weights are borrowed. Lend them all.
    pub fn swap_back_lent<'a>(&mut self, lent: impl IntoIterator<Item = Lent<'a>>) -> Result<()> {
        self.swap_lent(Swap::Back, lent.into_iter().collect())
    }

    fn swap_lent(&mut self, swap: Swap, lent: Vec<Lent>) -> Result<()> {
        self.backend
            .swap_with(&mut self.run, swap, |backend, run| backend.swap_lent(run, swap, lent))
    }

    /// Grows, prunes or reorders the rows of `ids`, which must have equally many. New row `i`
    /// continues old row `origins[i]`, or starts with zero weights and new state if that is
    /// [`FRESH_ROW`](crate::FRESH_ROW). Any other origin out of range starts fresh too, and is
    /// [reported](Report::invalid_rows). Written masks are dropped, and a step fails until they
    /// are written again.
    pub fn resize_rows(&mut self, ids: &[TensorId], origins: &[u32]) -> Result<()> {
        block_on(self.resize_from_host(ids, origins))
    }
}
