//! The reference's side of the optimizer's calls.

use std::ops::Range;

use super::backend::{InF64, Vectors};
use crate::error::{Error, Result};
use crate::formats::format::Format;
use crate::model::description::Description;
use crate::model::group::{Group, GroupId};
use crate::model::layout::{Array, Lot, Span};
use crate::model::precision::Precision;
use crate::model::tensor::{Storage, Tensor};
use crate::optimizer::engine::{Backend, Engine, FRESH_ROW};
use crate::optimizer::memory;
use crate::optimizer::run::{Record, Run, Swap};
use crate::step::statistics::Counters;
use crate::step::status::Status;

fn indices(description: &Description, span: &Span) -> Range<usize> {
    description.coding(span.tensor, span.array).indices(&span.elements)
}

/// Zeroed vectors for these arrays of the tensors in `description`, all or none.
fn zeroed(
    description: &Description,
    wanted: Vec<(usize, Array)>,
) -> Result<Vec<(usize, Array, Vec<f64>)>> {
    let len = |at, array| indices(description, &description.whole(at, array)).len() as u64;
    let (positions, elements): (Vec<_>, Vec<_>) =
        wanted.iter().map(|&(at, array)| (at, len(at, array))).unzip();
    let bytes = 8 * elements.iter().sum::<u64>();
    let too_large = || Error::OutOfMemory { what: description.allocation_label(&positions, bytes) };
    if !memory::could_hold(bytes) {
        return Err(too_large());
    }
    let allocate = |((position, array), len)| {
        let values = usize::try_from(len).ok().and_then(|len| bytemuck::try_zeroed_vec(len).ok());
        Ok((position, array, values.ok_or_else(too_large)?))
    };
    wanted.into_iter().zip(elements).map(allocate).collect()
}

/// Each array of `lot` that the tensors at `positions` have in `description`.
fn arrays(description: &Description, lot: Lot, positions: &[usize]) -> Vec<(usize, Array)> {
    let of_tensor = |&at: &usize| {
        description
            .layout(&description.tensors[at])
            .owned(lot, Storage::Owned)
            .codings()
            .map(move |(array, _)| (at, array))
    };
    positions.iter().flat_map(of_tensor).collect()
}

fn format(description: &Description, span: &Span) -> Format {
    if span.array == Array::Grads {
        description.group_of(&description.tensors[span.tensor]).precision.grads
    } else {
        Format::F32
    }
}

impl Backend for InF64 {}

impl Engine for InF64 {
    type Home = Vectors;

    fn adapt_group(&mut self, id: GroupId, group: Group) -> Group {
        self.given.insert(id, group.precision);
        group.precision(Precision { grads: group.precision.grads, ..Precision::default() })
    }

    fn given_group(&self, id: GroupId, group: Group) -> Group {
        group.precision(self.given[&id])
    }

    fn adapt_tensor(tensor: Tensor) -> Tensor {
        tensor.storage(Storage::Owned)
    }

    fn step(&mut self, run: &mut Run<Vectors>) -> Result<()> {
        let trained = run.positions(|_, record| !record.settings.frozen);
        trained
            .iter()
            .try_for_each(|&at| run.records[at].check_unmasked(&run.description.tensors[at]))?;
        self.provide_state(run, trained.into_iter())?;
        self.take_step(run);
        Ok(())
    }

    fn held_bytes(&self, run: &Run<Vectors>) -> u64 {
        run.records
            .iter()
            .flat_map(|record| &record.home.arrays.0)
            .map(|values| size_of_val(&values[..]) as u64)
            .sum()
    }

    fn allocate(&mut self, run: &mut Run<Vectors>, lot: Lot, positions: &[usize]) -> Result<()> {
        for (position, array, values) in
            zeroed(&run.description, arrays(&run.description, lot, positions))?
        {
            run.records[position].home.arrays[array] = values;
        }
        Ok(())
    }

    fn release(&mut self, run: &mut Run<Vectors>, lot: Lot, positions: &[usize]) {
        for &position in positions {
            lot.arrays().for_each(|array| run.records[position].home.arrays[array] = Vec::new());
        }
    }

    fn rehouse(
        &mut self,
        run: &mut Run<Vectors>,
        new: &Description,
        lots: &[(Lot, Vec<usize>)],
    ) -> Result<()> {
        let mut moved = zeroed(
            new,
            lots.iter().flat_map(|(lot, positions)| arrays(new, *lot, positions)).collect(),
        )?;
        for (position, array, values) in &mut moved {
            let old = &run.records[*position].home.arrays[*array];
            values[..old.len()].copy_from_slice(old);
        }
        lots.iter().for_each(|(lot, positions)| self.release(run, *lot, positions));
        moved.into_iter().for_each(|(position, array, values)| {
            run.records[position].home.arrays[array] = values
        });
        Ok(())
    }

    async fn resize(
        &mut self,
        run: &mut Run<Vectors>,
        new: &Description,
        positions: &[usize],
        origins: &[u32],
    ) -> Result<()> {
        let old_rows = run.description.tensors[positions[0]].rows();
        let wanted = run
            .lots(positions)
            .into_iter()
            .flat_map(|(lot, positions)| arrays(new, lot, &positions))
            .collect();
        for (position, array, mut values) in zeroed(new, wanted)? {
            let (tensor, old) =
                (&new.tensors[position], &mut run.records[position].home.arrays[array]);
            let (row_len, start) =
                (values.len() / origins.len().max(1), new.start(tensor, array) as f32);
            for (element, value) in values.iter_mut().enumerate() {
                let origin = origins[element / row_len];
                *value = if u64::from(origin) < old_rows {
                    old[origin as usize * row_len + element % row_len]
                } else {
                    start.into()
                };
            }
            *old = values;
        }
        for &position in positions {
            let record = &mut run.records[position];
            record.awaits_mask |= record.home.mask.take().is_some();
            record.home.history.gather(&new.tensors[position], origins);
        }
        for _ in
            origins.iter().filter(|&&origin| origin != FRESH_ROW && u64::from(origin) >= old_rows)
        {
            self.status.invalid_rows = self.status.invalid_rows.saturating_add(1);
        }
        Ok(())
    }

    fn swap(&mut self, run: &mut Run<Vectors>, swap: Swap) -> Result<()> {
        for position in run.positions(|_, record| record.is_stashed) {
            let evaluation = run.evaluation(position);
            let given = self.given[&run.description.tensors[position].group];
            let arrays = &mut run.records[position].home.arrays;
            for element in 0..arrays[Array::Weights].len() {
                let weight = arrays[Array::Weights][element];
                arrays[Array::Weights][element] = match (swap, evaluation) {
                    (Swap::Back, _) => arrays[Array::Stash][element],
                    (Swap::Evaluation, Some(evaluation)) => {
                        let stored = arrays[Array::State(evaluation.slot)][element];
                        evaluation.weight(weight, stored, given.params.max_weight().into())
                    }
                    _ if arrays[Array::Average][element].to_bits() == 0 => weight,
                    _ => arrays[Array::Average][element],
                };
                arrays[Array::Stash][element] = weight;
            }
        }
        Ok(())
    }

    fn check_access(&self, _: &Run<Vectors>, _: usize, _: Array, _: bool) -> Result<()> {
        Ok(())
    }

    async fn read(
        &self,
        run: &Run<Vectors>,
        spans: &[Span],
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        spans.iter().flat_map(Span::pieces).try_for_each(|span| {
            let array = &run.records[span.tensor].home.arrays[span.array];
            let values: Vec<_> =
                array[indices(&run.description, &span)].iter().map(|&value| value as f32).collect();
            match values.is_empty() {
                true => Ok(()),
                false => sink(&format(&run.description, &span).encode(&values)),
            }
        })
    }

    fn write(&mut self, run: &mut Run<Vectors>, span: &Span, bytes: &[u8]) -> Result<()> {
        let (values, home) =
            (format(&run.description, span).decoded(bytes), &mut run.records[span.tensor].home);
        if span.array == Array::Weights {
            home.history.restart(span, &values);
        }
        home.arrays[span.array][indices(&run.description, span)]
            .iter_mut()
            .zip(&*values)
            .for_each(|(stored, &value)| *stored = value.into());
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
        run: &Run<Vectors>,
        positions: Range<usize>,
    ) -> Result<Vec<Counters>> {
        let counters = |Record { home, .. }: &Record<Vectors>| Counters {
            step: home.step,
            running: home.running.map(|value| value as f32),
            norms: home.norms.map(|norms| norms.map(|norm| norm as f32)),
        };
        Ok(run.records[positions].iter().map(counters).collect())
    }

    fn write_counters(
        &mut self,
        run: &mut Run<Vectors>,
        first: usize,
        counters: &[Counters],
    ) -> Result<()> {
        for (Record { home, .. }, counters) in run.records[first..].iter_mut().zip(counters) {
            (home.step, home.running) = (counters.step, counters.running.map(f64::from));
            home.norms = counters.norms.map(|norms| norms.map(f64::from));
        }
        Ok(())
    }

    fn write_mask(
        &mut self,
        run: &mut Run<Vectors>,
        position: usize,
        visible: Option<&[u32]>,
    ) -> Result<()> {
        run.records[position].home.mask = visible.map(<[u32]>::to_vec);
        Ok(())
    }

    fn has_mask(&self, run: &Run<Vectors>, position: usize) -> bool {
        run.records[position].home.mask.is_some()
    }
}
