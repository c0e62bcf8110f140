//! What an optimizer updates, and how. The GPU and the CPU take the same description.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::group::{Group, GroupId};
use super::layout::{Array, ArrayBytes, Coding, Layout, Span};
use super::options::StepOptions;
use super::tensor::{Tensor, TensorId, hash_name};
use crate::error::{Error, Result};
use crate::formats::int8::BLOCK;
use crate::rules::muon::Muon;
use crate::rules::pool::PENALTY;
use crate::rules::table::Rule;
use crate::{check, limits};

/// Groups, tensors and step options. It is checked when an optimizer is made from it.
#[derive(Clone, Debug, PartialEq)]
pub struct Description {
    /// What a step does around the update.
    pub options: StepOptions,
    /// A removed group leaves a gap, so that the ids of the others stay.
    pub(crate) groups: Vec<Option<Group>>,
    pub(crate) tensors: Vec<Tensor>,
    /// By the hash of its name, each tensor's position. Of two with one name, it holds the first.
    positions: FxHashMap<u64, usize>,
}

impl Description {
    /// Starts with a first group, which may be given as just a rule.
    pub fn new(group: impl Into<Group>) -> Self {
        Self::of_parts(StepOptions::default(), vec![Some(group.into())], Vec::new())
    }

    pub(crate) fn of_parts(
        options: StepOptions,
        groups: Vec<Option<Group>>,
        tensors: Vec<Tensor>,
    ) -> Self {
        let mut description =
            Self { options, groups, tensors: Vec::new(), positions: FxHashMap::default() };
        for tensor in tensors {
            description.add_tensor(tensor);
        }
        description
    }

    /// Adds a group.
    pub fn add_group(&mut self, group: impl Into<Group>) -> GroupId {
        self.groups.push(Some(group.into()));
        GroupId(self.groups.len() - 1)
    }

    /// Adds a tensor. Owned weights and gradients start at zero.
    pub fn add_tensor(&mut self, tensor: Tensor) -> TensorId {
        let id = tensor.id();
        self.positions.entry(id.name).or_insert(self.tensors.len());
        self.tensors.push(tensor);
        id
    }

    /// Moves the first group's matrices to a new group under Muon, which is returned. Vectors and
    /// scalars stay, and so do tensors whose names contain one of `except`. Name the embeddings and
    /// the output layer there, since they train better under AdamW.
    ///
    /// The new group has the first one's formats, except that 8-bit state becomes bf16.
    pub fn use_muon(&mut self, muon: Muon, except: &[&str]) -> Result<GroupId> {
        let names = || self.tensors.iter().map(|tensor| &tensor.name);
        for part in except {
            let problem = format_args!("has {part:?}, which is in no tensor's name");
            check::that("except", names().any(|name| name.contains(part)), problem)
                .map_err(|problem| problem.of("use_muon"))?;
        }
        let moves = |tensor: &Tensor| {
            tensor.group == GroupId::default()
                && tensor.shape.len() > 1
                && !except.iter().any(|part| tensor.name.contains(part))
        };
        let problem = "has no matrix left to move; add the tensors first";
        check::that("the first group", self.tensors.iter().any(moves), problem)
            .map_err(|problem| problem.of("use_muon"))?;
        let (rule, mut precision) = (Rule::from(muon), self.first_group().precision);
        precision.state = precision.state.min(rule.narrowest());
        let group = self.add_group(Group { rule, precision });
        self.tensors
            .iter_mut()
            .filter(|tensor| moves(tensor))
            .for_each(|tensor| tensor.group = group);
        Ok(group)
    }

    /// Removes the tensors from position `len` on.
    pub(crate) fn truncate(&mut self, len: usize) {
        for tensor in self.tensors.drain(len..) {
            let name = hash_name(&tensor.name);
            if self.positions.get(&name).is_some_and(|&position| position >= len) {
                self.positions.remove(&name);
            }
        }
    }

    /// Removes the tensors at `removed`, which ascend, from a description that has been checked.
    pub(crate) fn remove(&mut self, removed: &[usize]) {
        self.positions.retain(|_, position| {
            removed.binary_search(position).map_err(|before| *position -= before).is_err()
        });
        remove_at(&mut self.tensors, removed);
    }

    /// The groups, in the order they were added.
    pub fn groups(&self) -> impl ExactSizeIterator<Item = (GroupId, &Group)> {
        let live = (0..)
            .map(GroupId)
            .zip(&self.groups)
            .filter_map(|(id, group)| Some((id, group.as_ref()?)));
        live.collect::<Vec<_>>().into_iter()
    }

    /// The tensors, in the order they were added.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = (TensorId, &Tensor)> {
        self.tensors.iter().map(|tensor| (tensor.id(), tensor))
    }

    /// The tensor called `name`.
    pub fn find(&self, name: &str) -> Option<TensorId> {
        self.position_named(name).map(|position| self.tensors[position].id())
    }

    pub(crate) fn position_named(&self, name: &str) -> Option<usize> {
        let position = self.positions.get(&hash_name(name)).copied();
        position.filter(|&position| self.tensors[position].name == name)
    }

    pub(crate) fn position(&self, id: TensorId) -> Result<usize> {
        let fits = |&position: &usize| self.tensors[position].hash_row_shape() == id.row_shape;
        self.positions
            .get(&id.name)
            .copied()
            .filter(fits)
            .ok_or(Error::UnknownId { kind: "tensor" })
    }

    /// The positions of `ids`, none of which may be given twice.
    pub(crate) fn distinct_positions(&self, ids: &[TensorId]) -> Result<Vec<usize>> {
        let mut positions = ids.iter().map(|&id| self.position(id)).collect::<Result<Vec<_>>>()?;
        positions.sort_unstable();
        match positions.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => {
                Err(Error::DuplicateTensor { tensor: self.tensors[pair[0]].name.clone() })
            }
            None => Ok(positions),
        }
    }

    /// One tensor.
    pub fn tensor(&self, id: TensorId) -> Result<&Tensor> {
        Ok(&self.tensors[self.position(id)?])
    }

    /// One group.
    pub fn group(&self, id: GroupId) -> Result<&Group> {
        self.groups.get(id.0).and_then(Option::as_ref).ok_or(Error::UnknownId { kind: "group" })
    }

    /// The elements of all tensors.
    pub fn elements(&self) -> u64 {
        self.tensors.iter().fold(0, |sum, tensor| sum.saturating_add(tensor.elements()))
    }

    /// The bytes of that many elements in each array of a tensor. Moments that rows or columns
    /// share do not count.
    pub fn array_bytes(&self, id: TensorId, elements: u32) -> Result<ArrayBytes> {
        let tensor = self.tensor(id)?;
        let rule = self.group(tensor.group)?.rule;
        let layout = self.layout(tensor).unpooled();
        let updated =
            layout.codings().filter(|(array, _)| ![Array::Grads, Array::Stash].contains(array));
        let surveyed = updated.clone().filter(|&(array, _)| array != Array::Average).count();
        let has_penalty = rule.spec().options[PENALTY] != 0.0;
        let passes = [
            self.options.measures().then_some(0),
            rule.pool(&tensor.shape).map(|_| has_penalty.into()),
            rule.surveys().then_some(surveyed),
        ];
        Ok(ArrayBytes {
            grads: layout.bytes(Array::Grads, elements.into()),
            updated: updated.map(|(_, coding)| coding.bytes(elements.into())).collect(),
            early_reads: passes.into_iter().flatten().collect(),
        })
    }

    /// The group that the report takes its rate from. It cannot be removed.
    pub(crate) fn first_group(&self) -> &Group {
        self.groups[0].as_ref().expect("the first group stays")
    }

    pub(crate) fn group_of(&self, tensor: &Tensor) -> &Group {
        self.live_group(tensor.group)
    }

    /// For the group of a tensor.
    pub(crate) fn live_group(&self, id: GroupId) -> &Group {
        self.groups[id.0].as_ref().expect("a group stays while it has tensors")
    }

    pub(crate) fn layout(&self, tensor: &Tensor) -> Layout {
        Layout::of_tensor(self.group_of(tensor), &self.options, &tensor.shape)
    }

    /// The coding of an array that the tensor is known to have.
    pub(crate) fn coding(&self, tensor: usize, array: Array) -> Coding {
        self.layout(&self.tensors[tensor])[array]
            .expect("callers ask only for arrays in the layout")
    }

    pub(crate) fn whole(&self, tensor: usize, array: Array) -> Span {
        Span { tensor, array, elements: 0..self.tensors[tensor].elements() }
    }

    /// Where `span` lies within its array.
    pub(crate) fn byte_range(&self, span: &Span) -> Range<u64> {
        self.coding(span.tensor, span.array).byte_range(&span.elements)
    }

    /// The value that fills an array before its first step.
    pub(crate) fn start(&self, tensor: &Tensor, array: Array) -> f64 {
        match array {
            Array::State(slot) => self.group_of(tensor).rule.spec().starts[slot],
            _ => 0.0,
        }
    }

    pub(crate) fn group_label(&self, id: GroupId) -> String {
        match self.tensors.iter().find(|tensor| tensor.group == id) {
            Some(tensor) => format!("group {} (with tensor {:?})", id.0, tensor.name),
            None => format!("group {}", id.0),
        }
    }

    /// Names an allocation for the tensors at `positions`, by the largest.
    pub(crate) fn allocation_label(&self, positions: &[usize], bytes: u64) -> String {
        let largest =
            positions.iter().map(|&at| &self.tensors[at]).max_by_key(|tensor| tensor.elements());
        let name = largest.map_or("", |tensor| &tensor.name);
        format!("{bytes} bytes in {} tensors, of which {name:?} is the largest", positions.len())
    }

    /// Checks `group` in the place of group `id`.
    pub(crate) fn check_group(&self, id: GroupId, group: &Group) -> Result<()> {
        limits::check(id.0 as u64 + 1, limits::MAX_GROUPS, || {
            format!("a count of {} groups", self.groups.len().max(id.0 + 1))
        })?;
        group.check().map_err(|problem| problem.of(self.group_label(id)))
    }

    /// Checks the tensors from position `first` on. Those before have `elements` in all. Returns
    /// the elements of all tensors.
    pub(crate) fn check_tensors(&self, first: usize, mut elements: u64) -> Result<u64> {
        let count = self.tensors.len();
        limits::check(count as u64, limits::MAX_TENSORS, || format!("a count of {count} tensors"))?;
        for (position, tensor) in self.tensors.iter().enumerate().skip(first) {
            tensor.check()?;
            let group = self.group(tensor.group).map_err(|_| {
                tensor.invalid(format!("there is no group number {}", tensor.group.0))
            })?;
            tensor.check_rule(&group.rule)?;
            if self.positions[&hash_name(&tensor.name)] != position {
                return Err(Error::DuplicateTensor { tensor: tensor.name.clone() });
            }
            elements += tensor.elements();
        }
        limits::check(elements, limits::MAX_ELEMENTS, || {
            format!("a total of {elements} elements")
        })?;
        Ok(elements)
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.options.check().map_err(|problem| problem.of("step options"))?;
        self.group(GroupId::default())?;
        // The last comes first, so that too many groups are refused at once.
        self.groups()
            .collect::<Vec<_>>()
            .into_iter()
            .rev()
            .try_for_each(|(id, group)| self.check_group(id, group))?;
        self.check_tensors(0, 0).map(drop)
    }

    /// Checks that the tensor's rows can be told apart in its state.
    pub(crate) fn check_rows(&self, tensor: &Tensor) -> Result<()> {
        let (row_len, rule) = (tensor.row_len(), &self.group_of(tensor).rule);
        if let Some(reason) = rule.declaration().needs_all_rows {
            return Err(tensor.invalid(format!(
                "{} {reason}, so it cannot mask or resize them; use Adam, with `row_moments` for less state",
                rule.name()
            )));
        }
        if self.layout(tensor)[Array::Scales].is_some() && !row_len.is_multiple_of(BLOCK as u64) {
            return Err(tensor.invalid(format!(
                "int8 state has blocks of {BLOCK}, which would span its rows of {row_len}; use bf16 state to mask or resize it"
            )));
        }
        Ok(())
    }

    pub(crate) fn check_mask(&self, tensor: &Tensor, flags: u64) -> Result<()> {
        tensor.check_separable(&self.group_of(tensor).rule, "a mask")?;
        self.check_rows(tensor)?;
        tensor.check_len("mask flags", tensor.rows(), flags)
    }

    pub(crate) fn check_average(&self, tensor: &Tensor) -> Result<()> {
        match self.options.ema_decay {
            Some(_) => Ok(()),
            None => Err(tensor.invalid("it has no average, because `ema_decay` is not set")),
        }
    }

    /// The description after giving the tensors at `positions`, which must have equally many rows,
    /// `rows` rows each.
    pub(crate) fn resized(&self, positions: &[usize], rows: u64) -> Result<Self> {
        let mut resized = self.clone();
        for &position in positions {
            let tensor = &self.tensors[position];
            self.check_rows(tensor)?;
            let old_rows = self.tensors[positions[0]].rows();
            tensor.check_len("rows, like the others resized with it", old_rows, tensor.rows())?;
            let first = resized.tensors[position].shape.first_mut();
            *first.ok_or_else(|| tensor.invalid("a scalar has no rows to resize"))? =
                rows.try_into().unwrap_or(usize::MAX);
        }
        resized.check()?;
        Ok(resized)
    }
}

/// Removes the items at `positions`, which ascend, and keeps the order of the others.
pub(crate) fn remove_at<T>(items: &mut Vec<T>, positions: &[usize]) {
    let (mut all, mut removed) = (0.., positions.iter().copied().peekable());
    items.retain(|_| all.next().and_then(|position| removed.next_if_eq(&position)).is_none());
}
