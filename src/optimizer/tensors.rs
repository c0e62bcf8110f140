//! Adds and removes tensors and groups on a running optimizer.

use super::engine::{Backend, Change};
use super::handle::Optimizer;
use super::run::{Record, Run};
use crate::error::Result;
use crate::model::description::Description;
use crate::model::group::{Group, GroupId};
use crate::model::layout::{Array, Layout, Lot};
use crate::model::tensor::{Tensor, TensorId};
use crate::step::statistics::Counters;
use crate::{check, limits};

impl<B: Backend> Optimizer<B> {
    /// Adds a tensor, which takes part from the next step on with a step count of its own. Owned
    /// weights and gradients start at zero. The other tensors' ranges stay valid.
    ///
    /// On a GPU, first submit the steps that you have recorded.
    pub fn add_tensor(&mut self, tensor: Tensor) -> Result<TensorId> {
        Ok(self.add_tensors([tensor])?[0])
    }

    /// Adds all of these tensors, or none. They lie together in memory, and so share dispatches.
    pub fn add_tensors(
        &mut self,
        tensors: impl IntoIterator<Item = Tensor>,
    ) -> Result<Vec<TensorId>> {
        self.run.check_unswapped("add a tensor")?;
        let Run { description, records, elements, .. } = &mut self.run;
        let first = records.len();
        // An endless iterator is refused as too long.
        let tensors = tensors.into_iter().take(limits::MAX_TENSORS as usize + 1 - first);
        let ids = tensors.map(|tensor| description.add_tensor(B::adapt_tensor(tensor))).collect();
        let checked = description.check_tensors(first, *elements);
        records.extend(description.tensors[first..].iter().map(Record::new));
        match checked.and_then(|elements| self.house(first).map(|()| elements)) {
            Ok(elements) => {
                self.run.elements = elements;
                self.backend.changed(Change::Work);
                Ok(ids)
            }
            Err(error) => {
                let added: Vec<_> = (first..self.run.records.len()).collect();
                self.backend.release(&mut self.run, Lot::Tensor, &added);
                self.run.records.truncate(first);
                self.run.description.truncate(first);
                Err(error)
            }
        }
    }

    /// Removes tensors with their state, and gives their memory back. Their ids are refused from
    /// then on. A call takes time in proportion to all tensors, so remove many in one.
    ///
    /// On a GPU, first submit the steps that you have recorded. Other tensors may move, so ask for
    /// every owned range again afterwards. A range that has moved can no longer be bound.
    pub fn remove_tensors(&mut self, ids: &[TensorId]) -> Result<()> {
        self.run.check_unswapped("remove a tensor")?;
        let positions = self.description().distinct_positions(ids)?;
        if positions.is_empty() {
            return Ok(());
        }
        self.backend.remove(&mut self.run, &positions)?;
        self.run.remove(&positions);
        self.backend.changed(Change::Work);
        self.backend.tidy(&mut self.run);
        Ok(())
    }

    /// Gives tensors other names, all at once, and returns their new ids. They keep their memory
    /// and everything in it. A checkpoint then holds them under the new names.
    pub fn rename_tensors(
        &mut self,
        names: &[(TensorId, impl AsRef<str>)],
    ) -> Result<Vec<TensorId>> {
        let old = self.description();
        old.distinct_positions(&names.iter().map(|&(id, _)| id).collect::<Vec<_>>())?;
        let (mut tensors, mut positions) = (old.tensors.clone(), Vec::new());
        for (id, name) in names {
            let position = old.position(*id)?;
            tensors[position].name = name.as_ref().to_owned();
            positions.push(position);
        }
        let new = Description::of_parts(old.options, old.groups.clone(), tensors);
        new.check()?;
        let Run { description, records, .. } = &mut self.run;
        *description = new;
        for &position in &positions {
            let Record::<B::Home> { id, name_hash, .. } =
                Record::new(&description.tensors[position]);
            (records[position].id, records[position].name_hash) = (id, name_hash);
        }
        self.backend.changed(Change::Work);
        Ok(positions.into_iter().map(|position| self.run.records[position].id).collect())
    }

    /// Adds a group, for tensors that are added later. It follows the run's schedule from where
    /// that stands.
    pub fn add_group(&mut self, group: impl Into<Group>) -> Result<GroupId> {
        let (group, id) = (group.into(), GroupId(self.description().groups.len()));
        self.description().check_group(id, &group)?;
        self.backend.changed(Change::Numbers);
        Ok(self.run.description.add_group(self.backend.adapt_group(id, group)))
    }

    /// Removes a group that has no tensors left. The first group stays, since the report has its rate.
    pub fn remove_group(&mut self, id: GroupId) -> Result<()> {
        let description = &mut self.run.description;
        description.group(id)?;
        let is_empty = description.tensors.iter().all(|tensor| tensor.group != id);
        check::that("group", id != GroupId::default(), "is the first, which cannot be removed")
            .and_then(|()| check::that("group", is_empty, "still has tensors; remove those first"))
            .map_err(|problem| problem.of(description.group_label(id)))?;
        description.groups[id.0] = None;
        Ok(())
    }

    /// Gives a group another rule, state format, rounding or use of master weights. The formats of
    /// its weights and gradients must stay.
    ///
    /// With the same maths, as between `Adam` and `AdamW` or when `amsgrad` is switched, the arrays
    /// that both rules keep carry over, rounded to nearest in a new format. Where none does, or
    /// `row_moments` is switched, the group's tensors start afresh, from a step count of zero. Weights, averages and the schedule
    /// go on in any case.
    ///
    /// On a GPU, first submit the steps that you have recorded, and ask for every owned range again
    /// afterwards.
    pub fn replace_group(&mut self, id: GroupId, group: impl Into<Group>) -> Result<()> {
        self.run.check_unswapped("replace a group")?;
        let (old, group) = (*self.description().group(id)?, group.into());
        self.description().check_group(id, &group)?;
        let formats = |group: Group| (group.precision.params, group.precision.grads);
        let stays = formats(group) == formats(self.backend.given_group(id, old));
        check::that("precision", stays, "cannot change the formats of weights and gradients; give it the group's own `params` and `grads`")
            .map_err(|problem| problem.of(self.description().group_label(id)))?;
        let mut new = self.description().clone();
        let adapted = self.backend.adapt_group(id, group);
        new.groups[id.0] = Some(adapted);
        let members = self.run.positions(|tensor, _| tensor.group == id);
        for &position in &members {
            let (tensor, record) = (&new.tensors[position], &self.run.records[position]);
            tensor.check_rule(&group.rule)?;
            if self.backend.has_mask(&self.run, position) {
                new.check_mask(tensor, tensor.rows())?;
            }
            if let Some(rates) = &record.settings.column_rates {
                tensor.check_column_rates(&group.rule, rates)?;
            }
        }

        let [before, after] = [old, adapted].map(|group| Layout::new(&group, &new.options));
        let is_in = |layout: &Layout, array| layout[array].is_some();
        let shares_array =
            Array::STATE.into_iter().any(|array| is_in(&before, array) && is_in(&after, array));
        let continues = old.rule.declaration() == adapted.rule.declaration()
            && old.rule.pooling() == adapted.rule.pooling()
            && (shares_array || old.rule.state_names() == adapted.rule.state_names());
        let mut lots = self.run.lots(&members);
        lots.retain(|(lot, _)| {
            lot.arrays().any(|array| before[array] != after[array])
                && (continues || *lot != Lot::State)
        });
        self.backend.void_recorded_steps(&self.run)?;
        self.backend.rehouse(&mut self.run, &new, &lots)?;
        self.run.description = new;
        self.backend.changed(Change::Numbers);
        self.backend.changed(Change::Work);

        if continues {
            for position in
                members.into_iter().filter(|&at| self.run.records[at].has_state).collect::<Vec<_>>()
            {
                for array in Array::STATE
                    .into_iter()
                    .filter(|&array| !is_in(&before, array) && is_in(&after, array))
                {
                    if self.description().start(&self.description().tensors[position], array) != 0.0
                    {
                        self.backend.write_start(&mut self.run, position, array)?;
                    }
                }
            }
        } else {
            self.forget_state(&members)?;
        }
        self.backend.tidy(&mut self.run);
        Ok(())
    }

    /// Makes tensors as if they had never trained.
    pub(crate) fn forget_state(&mut self, positions: &[usize]) -> Result<()> {
        self.backend.release(&mut self.run, Lot::State, positions);
        for neighbours in positions.chunk_by(|a, b| a + 1 == *b) {
            neighbours.iter().for_each(|&at| self.run.records[at].has_state = false);
            let fresh = vec![Counters::default(); neighbours.len()];
            self.backend.write_counters(&mut self.run, neighbours[0], &fresh)?;
        }
        Ok(())
    }
}
