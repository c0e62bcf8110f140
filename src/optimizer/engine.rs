//! What an optimizer asks of a backend.

use std::fmt::Debug;
use std::ops::Range;

use super::run::{Run, Swap};
use crate::check;
use crate::error::Result;
use crate::model::description::Description;
use crate::model::group::{Group, GroupId};
use crate::model::layout::{Array, Lot, Span};
use crate::model::tensor::Tensor;
use crate::step::statistics::Counters;
use crate::step::status::Status;

/// In a list of row origins: the new row continues no old one.
pub const FRESH_ROW: u32 = u32::MAX;

/// What a backend may have cached from a [`Run`] that has since changed.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    /// Only rates and other numbers.
    Numbers,
    /// Which tensors take part, or which kernels they need.
    Work,
}

/// Holds the tensors and runs the steps. Arguments are already checked, tensors are known by their
/// positions, and a call that fails has changed nothing.
pub trait Engine {
    /// Where one tensor's arrays are.
    type Home: Default + Debug;

    /// The group that it keeps in place of the one that the caller gave.
    fn adapt_group(&mut self, _: GroupId, group: Group) -> Group {
        group
    }

    /// The other way round, as far as the formats of weights and gradients go.
    fn given_group(&self, _: GroupId, group: Group) -> Group {
        group
    }

    /// The tensor that it keeps in place of the one that the caller gave.
    fn adapt_tensor(tensor: Tensor) -> Tensor {
        tensor
    }

    fn changed(&mut self, _: Change) {}

    fn step(&mut self, run: &mut Run<Self::Home>) -> Result<()>;

    fn wait(&self) -> Result<()> {
        Ok(())
    }

    /// Makes steps that were recorded but not yet submitted fail when they are. This comes before a
    /// change that they would otherwise follow, although the caller made it after them.
    fn void_recorded_steps(&mut self, _: &Run<Self::Home>) -> Result<()> {
        Ok(())
    }

    fn held_bytes(&self, run: &Run<Self::Home>) -> u64;

    /// Gives tensors that have no arrays of `lot` zeroed ones. [`Lot::Tensor`] is asked for only
    /// when tensors have just been added.
    fn allocate(&mut self, run: &mut Run<Self::Home>, lot: Lot, positions: &[usize]) -> Result<()>;

    /// Frees the tensors' arrays of `lot`.
    fn release(&mut self, run: &mut Run<Self::Home>, lot: Lot, positions: &[usize]);

    /// Moves lots into the layouts that they have in `new`, which has the same tensors. An array
    /// in both layouts keeps its values, in whatever format. Any other starts at zero.
    fn rehouse(
        &mut self,
        run: &mut Run<Self::Home>,
        new: &Description,
        lots: &[(Lot, Vec<usize>)],
    ) -> Result<()>;

    /// Moves the tensors' rows to where `origins` says, as in `resize_rows`, and drops their masks
    /// and bindings. `new` has the new shapes.
    fn resize(
        &mut self,
        run: &mut Run<Self::Home>,
        new: &Description,
        positions: &[usize],
        origins: &[u32],
    ) -> impl Future<Output = Result<()>>;

    /// Comes before the records at `positions`, which ascend, are removed.
    fn remove(&mut self, _: &mut Run<Self::Home>, _positions: &[usize]) -> Result<()> {
        Ok(())
    }

    /// Gives back the memory that no record uses any more, moving other arrays if that takes it.
    fn tidy(&mut self, _: &mut Run<Self::Home>) {}

    /// Swaps the tensors that are [stashed](super::run::Record::is_stashed).
    fn swap(&mut self, run: &mut Run<Self::Home>, swap: Swap) -> Result<()>;

    /// Whether `read` (or `write`) can reach the array, which matters for borrowed ones.
    fn check_access(
        &self,
        run: &Run<Self::Home>,
        position: usize,
        array: Array,
        writes: bool,
    ) -> Result<()>;

    /// Hands the spans' bytes to `sink`, in order, in pieces that hold whole elements.
    fn read(
        &self,
        run: &Run<Self::Home>,
        spans: &[Span],
        sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> impl Future<Output = Result<()>>;
    fn write(&mut self, run: &mut Run<Self::Home>, span: &Span, bytes: &[u8]) -> Result<()>;
    fn read_status(&self) -> impl Future<Output = Result<Status>>;
    fn write_status(&mut self, status: &Status) -> Result<()>;
    fn read_counters(
        &self,
        run: &Run<Self::Home>,
        positions: Range<usize>,
    ) -> impl Future<Output = Result<Vec<Counters>>>;
    fn write_counters(
        &mut self,
        run: &mut Run<Self::Home>,
        first: usize,
        counters: &[Counters],
    ) -> Result<()>;
    fn write_mask(
        &mut self,
        run: &mut Run<Self::Home>,
        position: usize,
        visible: Option<&[u32]>,
    ) -> Result<()>;
    fn has_mask(&self, run: &Run<Self::Home>, position: usize) -> bool;

    /// Fills an array with the value that it starts from.
    fn write_start(
        &mut self,
        run: &mut Run<Self::Home>,
        position: usize,
        array: Array,
    ) -> Result<()> {
        let description = &run.description;
        let coding = description.coding(position, array);
        let word = coding.word(description.start(&description.tensors[position], array));
        for span in description.whole(position, array).pieces() {
            let len = coding.bytes(span.len() as u64) as usize;
            self.write(run, &span, &bytemuck::cast_slice(&vec![word; len.div_ceil(4)])[..len])?;
        }
        Ok(())
    }

    /// Gives the tensors that have no state yet the state that their rule starts with.
    fn provide_state(
        &mut self,
        run: &mut Run<Self::Home>,
        positions: impl Iterator<Item = usize>,
    ) -> Result<()> {
        let positions: Vec<_> = positions.filter(|&at| !run.records[at].has_state).collect();
        if positions.is_empty() {
            return Ok(());
        }
        self.allocate(run, Lot::State, &positions)?;
        for position in positions {
            run.records[position].has_state = true;
            let rule = run.description.group_of(&run.description.tensors[position]).rule;
            for (slot, (array, start)) in
                rule.arrays().into_iter().zip(rule.spec().starts).enumerate()
            {
                if array.is_some() && start != 0.0 {
                    self.write_start(run, position, Array::State(slot))?;
                }
            }
            if !rule.declaration().running().is_empty() {
                self.write_counters(run, position, &[Counters::new(&rule)])?;
            }
        }
        Ok(())
    }

    /// Runs `swap` between allocating the stash and freeing it.
    fn swap_with(
        &mut self,
        run: &mut Run<Self::Home>,
        direction: Swap,
        swap: impl FnOnce(&mut Self, &mut Run<Self::Home>) -> Result<()>,
    ) -> Result<()> {
        if run.swapped == direction {
            return Ok(());
        }
        if direction != Swap::Back {
            run.check_whole("swap")?;
            let can_swap =
                direction != Swap::Average || run.description.options.ema_decay.is_some();
            check::that("ema_decay", can_swap, "is not set, so there is no average to swap in")
                .map_err(|problem| problem.of("step options"))?;
            let changes = |&at: &usize| direction == Swap::Average || run.evaluation(at).is_some();
            let positions: Vec<_> = (0..run.records.len()).filter(changes).collect();
            self.void_recorded_steps(run)?;
            self.allocate(run, Lot::Stash, &positions)?;
            positions.into_iter().for_each(|at| run.records[at].is_stashed = true);
        }
        let outcome = swap(self, run);
        if outcome.is_ok() {
            run.swapped = direction;
        }
        if run.swapped == Swap::Back {
            let stashed = run.positions(|_, record| record.is_stashed);
            self.release(run, Lot::Stash, &stashed);
            stashed.into_iter().for_each(|at| run.records[at].is_stashed = false);
        }
        outcome
    }
}

/// Where an [`Optimizer`](crate::Optimizer) runs: [`OnGpu`](crate::OnGpu), [`OnCpu`](crate::OnCpu)
/// or [`InF64`](crate::InF64). Use it as a bound in code that serves them all.
pub trait Backend: Engine {}
