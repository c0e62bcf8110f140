//! A tensor's description, and its id.

use std::hash::{BuildHasher, DefaultHasher, Hasher};

use super::group::GroupId;
use crate::error::{Error, Result};
use crate::rules::table::Rule;
use crate::{check, limits};

/// A tensor of a [`Description`](crate::Description), and of every optimizer made from it.
///
/// It follows from the tensor's name and the shape of its rows. So it stays valid while other
/// tensors come and go, and in any description that has the same tensor. Elsewhere it is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TensorId {
    pub(super) name: u64,
    pub(super) row_shape: u64,
}

pub(super) fn hash_name(name: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(name.as_bytes());
    hasher.finish()
}

/// Who holds a tensor's weights and gradients. State is always the optimizer's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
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

    pub(crate) fn matrix_shape(&self) -> [usize; 2] {
        [self.rows() as usize, self.row_len() as usize]
    }

    pub(crate) fn id(&self) -> TensorId {
        TensorId { name: hash_name(&self.name), row_shape: self.hash_row_shape() }
    }

    /// The rows are not counted, since they can be resized.
    pub(super) fn hash_row_shape(&self) -> u64 {
        rustc_hash::FxBuildHasher.hash_one(self.shape.get(1..))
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

    /// Checks that `rule` can update it.
    pub(crate) fn check_rule(&self, rule: &Rule) -> Result<()> {
        match rule.needs_matrices() && self.shape.len() < 2 {
            true => Err(self.invalid(format!(
                "{} updates only matrices, and its shape is {:?}; put it in a group with another rule, such as adamw",
                rule.name(),
                self.shape
            ))),
            false => Ok(()),
        }
    }

    /// Checks that `rule` can treat rows or columns apart, as `feature` does.
    pub(crate) fn check_separable(&self, rule: &Rule, feature: &str) -> Result<()> {
        match rule.needs_matrices() {
            true => Err(self.invalid(format!(
                "{} updates a matrix as a whole, so it cannot have {feature}",
                rule.name()
            ))),
            false => Ok(()),
        }
    }

    pub(crate) fn check_column_rates(&self, rule: &Rule, factors: &[f32]) -> Result<()> {
        self.check_separable(rule, "column rates")?;
        self.check_len("column rates", self.row_len(), factors.len() as u64)?;
        factors
            .iter()
            .try_for_each(|&factor| check::factor("column_rates", factor.into()))
            .map_err(|problem| problem.of(format!("tensor {:?}", self.name)))
    }

    pub(crate) fn check_lr_scale(&self, factor: f32) -> Result<()> {
        check::factor("lr_scale", factor.into())
            .map_err(|problem| problem.of(format!("tensor {:?}", self.name)))
    }

    /// For a call that lends the array that `label` names. `borrowed` says whether it may.
    pub(crate) fn check_borrows(&self, borrowed: bool, label: &str) -> Result<()> {
        match borrowed {
            true => Ok(()),
            false => Err(self.invalid(format!(
                "the optimizer owns its {label}; to lend them, describe it with another `Storage`"
            ))),
        }
    }

    /// The error for borrowed weights that a call needs and lacks.
    pub(crate) fn weights_missing(&self) -> Error {
        self.invalid("its weights are borrowed, and none were given; give them whenever it has a gradient, in every step with `ema_decay`, and for a swap")
    }

    pub(super) fn check(&self) -> Result<()> {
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
