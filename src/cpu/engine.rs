//! The CPU's side of the optimizer's calls.

use std::ops::Range;

use super::backend::OnCpu;
use super::moves::{gather_rows, rehouse};
use super::store::{Bank, CpuHome};
use crate::error::Result;
use crate::model::description::Description;
use crate::model::layout::{Array, Lot, Span};
use crate::optimizer::engine::{Backend, Engine, FRESH_ROW};
use crate::optimizer::run::{Run, Swap};
use crate::step::statistics::Counters;
use crate::step::status::{Status, saturate};

impl Backend for OnCpu {}

impl Engine for OnCpu {
    type Home = CpuHome;

    fn step(&mut self, run: &mut Run<CpuHome>) -> Result<()> {
        run.check_needs_no_grads("lend them to `step_lent`, or freeze it")?;
        self.step_lent(run, Vec::new())
    }

    fn held_bytes(&self, _: &Run<CpuHome>) -> u64 {
        self.store.bytes()
    }

    fn allocate(&mut self, run: &mut Run<CpuHome>, lot: Lot, positions: &[usize]) -> Result<()> {
        let bank = Bank::new(&run.description, lot, positions)?;
        self.store.adopt(&mut run.records, positions, bank);
        Ok(())
    }

    fn release(&mut self, run: &mut Run<CpuHome>, lot: Lot, positions: &[usize]) {
        self.store.release(&mut run.records, lot, positions);
    }

    fn rehouse(
        &mut self,
        run: &mut Run<CpuHome>,
        new: &Description,
        lots: &[(Lot, Vec<usize>)],
    ) -> Result<()> {
        rehouse(&mut self.store, run, new, lots)
    }

    async fn resize(
        &mut self,
        run: &mut Run<CpuHome>,
        new: &Description,
        positions: &[usize],
        origins: &[u32],
    ) -> Result<()> {
        gather_rows(&mut self.store, run, new, positions, origins)?;
        let rows = run.description.tensors[positions[0]].rows();
        let invalid =
            origins.iter().filter(|&&row| row != FRESH_ROW && u64::from(row) >= rows).count();
        self.status.invalid_rows =
            self.status.invalid_rows.saturating_add(saturate(invalid as u64));
        for &position in positions {
            let record = &mut run.records[position];
            record.awaits_mask |= record.home.mask.take().is_some();
        }
        Ok(())
    }

    fn remove(&mut self, run: &mut Run<CpuHome>, positions: &[usize]) -> Result<()> {
        self.store.remove(&mut run.records, positions);
        Ok(())
    }

    fn tidy(&mut self, run: &mut Run<CpuHome>) {
        let lots = Lot::ALL.map(|lot| (lot, self.store.stranded(lot)));
        if lots.iter().any(|(_, positions)| !positions.is_empty()) {
            let description = run.description.clone();
            // Without room for the move, the tensors stay where they are, which is still right.
            let _ = rehouse(&mut self.store, run, &description, &lots);
        }
    }

    fn swap(&mut self, run: &mut Run<CpuHome>, swap: Swap) -> Result<()> {
        self.swap_lent(run, swap, Vec::new())
    }

    fn check_access(
        &self,
        run: &Run<CpuHome>,
        position: usize,
        array: Array,
        _: bool,
    ) -> Result<()> {
        let tensor = &run.description.tensors[position];
        match array.is_borrowed(tensor.storage) {
            true => Err(tensor
                .invalid(format!("its {} are borrowed, so only you hold them", array.label()))),
            false => Ok(()),
        }
    }

    async fn read(
        &self,
        run: &Run<CpuHome>,
        spans: &[Span],
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        spans.iter().try_for_each(|span| sink(self.store.span(run, span)))
    }

    fn write(&mut self, run: &mut Run<CpuHome>, span: &Span, bytes: &[u8]) -> Result<()> {
        self.store.span_mut(run, span).copy_from_slice(bytes);
        Ok(())
    }

    async fn read_status(&self) -> Result<Status> {
        Ok(self.status)
    }

    fn write_status(&mut self, status: &Status) -> Result<()> {
        self.status = *status;
        Ok(())
    }

    async fn read_counters(
        &self,
        run: &Run<CpuHome>,
        positions: Range<usize>,
    ) -> Result<Vec<Counters>> {
        Ok(run.records[positions].iter().map(|record| record.home.counters).collect())
    }

    fn write_counters(
        &mut self,
        run: &mut Run<CpuHome>,
        first: usize,
        counters: &[Counters],
    ) -> Result<()> {
        for (record, &counters) in run.records[first..].iter_mut().zip(counters) {
            record.home.counters = counters;
        }
        Ok(())
    }

    fn write_mask(
        &mut self,
        run: &mut Run<CpuHome>,
        position: usize,
        visible: Option<&[u32]>,
    ) -> Result<()> {
        run.records[position].home.mask = visible.map(<[u32]>::to_vec);
        Ok(())
    }

    fn has_mask(&self, run: &Run<CpuHome>, position: usize) -> bool {
        run.records[position].home.mask.is_some()
    }
}
