//! What an optimizer updates, and how. The GPU and the CPU take the same description.

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::options::StepOptions;
use super::precision::Precision;
use crate::check::Checked;
use crate::error::{Error, Result};
use crate::rules::table::Rule;
use crate::{check, limits};

/// A tensor of a [`Description`], and of every optimizer made from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TensorId(pub(crate) usize);

/// A group of a [`Description`]. The default is the first group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct GroupId(pub(crate) usize);

/// Tensors that share a rule, its options and their formats. Groups that differ only in
/// numbers share dispatches.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    /// The rule and its options.
    pub rule: Rule,
    /// The formats.
    pub precision: Precision,
}

impl Group {
    /// A group in f32.
    pub fn new(rule: impl Into<Rule>) -> Self {
        Self { rule: rule.into(), precision: Precision::default() }
    }

    /// The same group in other formats.
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    pub(crate) fn check(&self) -> Checked {
        self.rule.check()?;
        let (state, narrowest) = (self.precision.state, self.rule.spec().narrowest);
        check::that(
            "precision.state",
            self.rule.supports(state),
            format_args!(
                "is {state}, which is not safe for {} with these options; use {narrowest}",
                self.rule.name()
            ),
        )
    }
}

impl<R: Into<Rule>> From<R> for Group {
    fn from(rule: R) -> Self {
        Self::new(rule)
    }
}

/// Who holds a tensor's weights and gradients. State is always the optimizer's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Storage {
    /// The optimizer holds both.
    #[default]
    Owned,
    /// The optimizer holds the weights, and you lend the gradients.
    BorrowedGrads,
    /// You lend both.
    Borrowed,
}

/// A named array of weights.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tensor {
    /// Unique within an optimizer. Errors, checkpoints and rounding noise go by it.
    pub name: String,
    /// The dimensions, outermost first. The first counts the rows.
    pub shape: Vec<usize>,
    /// Its group.
    pub group: GroupId,
    /// Who holds its weights and gradients.
    pub storage: Storage,
}

impl Tensor {
    /// An owned tensor in the first group.
    pub fn new(name: impl Into<String>, shape: impl AsRef<[usize]>) -> Self {
        Self {
            name: name.into(),
            shape: shape.as_ref().to_vec(),
            group: GroupId::default(),
            storage: Storage::Owned,
        }
    }

    /// The same tensor in another group.
    #[must_use]
    pub fn group(self, group: GroupId) -> Self {
        Self { group, ..self }
    }

    /// The same tensor, held another way.
    #[must_use]
    pub fn storage(self, storage: Storage) -> Self {
        Self { storage, ..self }
    }

    /// The number of elements.
    pub fn elements(&self) -> u64 {
        self.rows().saturating_mul(self.row_len())
    }

    /// The first dimension; 1 for a scalar.
    pub fn rows(&self) -> u64 {
        self.shape.first().map_or(1, |&rows| rows as u64)
    }

    /// The elements in one row: the product of the other dimensions.
    pub fn row_len(&self) -> u64 {
        self.shape.iter().skip(1).fold(1, |len: u64, &size| len.saturating_mul(size as u64))
    }

    pub(crate) fn invalid(&self, problem: impl Into<String>) -> Error {
        Error::InvalidTensor { tensor: self.name.clone(), problem: problem.into() }
    }

    pub(crate) fn check_len(&self, what: &'static str, expected: u64, got: u64) -> Result<()> {
        if got == expected {
            Ok(())
        } else {
            Err(Error::WrongLength { tensor: self.name.clone(), what, expected, got })
        }
    }

    pub(crate) fn check_column_rates(&self, factors: &[f32]) -> Result<()> {
        self.check_len("column rates", self.row_len(), factors.len() as u64)?;
        factors
            .iter()
            .try_for_each(|&factor| check::factor("column_rates", factor.into()))
            .map_err(|problem| problem.of(format!("tensor {:?}", self.name)))
    }

    fn check(&self) -> Result<()> {
        let Self { name, shape, .. } = self;
        limits::check(name.len() as u64, limits::MAX_NAME_BYTES, || {
            format!("the {}-byte name of tensor \"{name:.40}…\"", name.len())
        })?;
        limits::check(shape.len() as u64, limits::MAX_DIMENSIONS, || {
            format!("tensor {name:?}, with {} dimensions,", shape.len())
        })?;
        let largest = self.elements().max(self.rows()).max(self.row_len());
        limits::check(largest, limits::MAX_TENSOR_ELEMENTS, || {
            format!("the size of tensor {name:?}, {shape:?},")
        })
    }
}

/// Groups, tensors and step options. It is checked when an optimizer is made from it.
#[derive(Clone, Debug, PartialEq)]
pub struct Description {
    /// What a step does around the update.
    pub options: StepOptions,
    pub(crate) groups: Vec<Group>,
    pub(crate) tensors: Vec<Tensor>,
}

impl Description {
    /// Starts with a first group, which may be given as just a rule.
    pub fn new(group: impl Into<Group>) -> Self {
        Self { options: StepOptions::default(), groups: vec![group.into()], tensors: Vec::new() }
    }

    /// Adds a group.
    pub fn add_group(&mut self, group: impl Into<Group>) -> GroupId {
        self.groups.push(group.into());
        GroupId(self.groups.len() - 1)
    }

    /// Adds a tensor. Owned weights and gradients start at zero.
    pub fn add_tensor(&mut self, tensor: Tensor) -> TensorId {
        self.tensors.push(tensor);
        TensorId(self.tensors.len() - 1)
    }

    /// The groups, in the order they were added.
    pub fn groups(&self) -> impl ExactSizeIterator<Item = (GroupId, &Group)> {
        self.groups.iter().enumerate().map(|(index, group)| (GroupId(index), group))
    }

    /// The tensors, in the order they were added.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = (TensorId, &Tensor)> {
        self.tensors.iter().enumerate().map(|(index, tensor)| (TensorId(index), tensor))
    }

    /// One tensor.
    pub fn tensor(&self, id: TensorId) -> Result<&Tensor> {
        self.tensors.get(id.0).ok_or(Error::UnknownId { kind: "tensor", index: id.0 })
    }

    /// One group.
    pub fn group(&self, id: GroupId) -> Result<&Group> {
        self.groups.get(id.0).ok_or(Error::UnknownId { kind: "group", index: id.0 })
    }

    /// The elements of all tensors.
    pub fn elements(&self) -> u64 {
        self.tensors.iter().fold(0, |sum, tensor| sum.saturating_add(tensor.elements()))
    }

    pub(crate) fn group_of(&self, tensor: &Tensor) -> &Group {
        &self.groups[tensor.group.0]
    }

    /// Checks `group` in the place of group `id`.
    pub(crate) fn check_group(&self, id: GroupId, group: &Group) -> Result<()> {
        group.check().map_err(|problem| problem.of(self.group_label(id)))
    }

    pub(crate) fn group_label(&self, id: GroupId) -> String {
        match self.tensors.iter().find(|tensor| tensor.group == id) {
            Some(tensor) => format!("group {} (with tensor {:?})", id.0, tensor.name),
            None => format!("group {}", id.0),
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let (groups, tensors) = (self.groups.len(), self.tensors.len());
        limits::check(groups as u64, limits::MAX_GROUPS, || format!("a count of {groups} groups"))?;
        limits::check(tensors as u64, limits::MAX_TENSORS, || {
            format!("a count of {tensors} tensors")
        })?;
        self.options.check().map_err(|problem| problem.of("step options"))?;
        self.groups().try_for_each(|(id, group)| self.check_group(id, group))?;
        let mut names = FxHashSet::default();
        for tensor in &self.tensors {
            tensor.check()?;
            self.group(tensor.group).map_err(|error| tensor.invalid(error.to_string()))?;
            if !names.insert(&tensor.name) {
                return Err(Error::DuplicateTensor { tensor: tensor.name.clone() });
            }
        }
        let elements = self.elements();
        limits::check(elements, limits::MAX_ELEMENTS, || format!("a total of {elements} elements"))
    }

    /// Names an allocation for `ids`, by its largest tensor.
    pub(crate) fn allocation_label(&self, ids: &[TensorId], bytes: u64) -> String {
        let largest =
            ids.iter().map(|id| &self.tensors[id.0]).max_by_key(|tensor| tensor.elements());
        let name = largest.map_or("", |tensor| &tensor.name);
        format!("{bytes} bytes in {} tensors, of which {name:?} is the largest", ids.len())
    }
}
