//! What an optimizer knows about its run, on any backend.

use rustc_hash::FxHashSet;

use crate::error::{Error, Result};
use crate::math::noise::name_hash;
use crate::model::description::{Description, remove_at};
use crate::model::layout::{Array, Lot};
use crate::model::tensor::{Tensor, TensorId};
use crate::rules::evaluation::Evaluation;

/// Everything about one tensor that its description does not say.
#[derive(Debug)]
pub struct Record<H> {
    pub(crate) id: TensorId,
    /// Seeds its rounding noise.
    pub(crate) name_hash: u32,
    pub(crate) settings: TensorSettings,
    /// Whether its [`Lot::State`](crate::model::layout::Lot::State) has been allocated.
    pub(crate) has_state: bool,
    /// Whether a resize has dropped its mask, and no other has been set since.
    pub(crate) awaits_mask: bool,
    /// Whether its weights are in its stash, and others have taken their place.
    pub(crate) is_stashed: bool,
    /// Where the backend keeps its arrays.
    pub(crate) home: H,
}

/// What a caller has set for one tensor. Checkpoints hold it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TensorSettings {
    pub frozen: bool,
    pub lr_scale: f32,
    pub column_rates: Option<Vec<f32>>,
}

impl Default for TensorSettings {
    fn default() -> Self {
        Self { frozen: false, lr_scale: 1.0, column_rates: None }
    }
}

impl<H: Default> Record<H> {
    pub(crate) fn new(tensor: &Tensor) -> Self {
        Self {
            id: tensor.id(),
            name_hash: name_hash(&tensor.name),
            settings: TensorSettings::default(),
            has_state: false,
            awaits_mask: false,
            is_stashed: false,
            home: H::default(),
        }
    }

    /// Checks a tensor that is about to train without a mask of its own.
    pub(crate) fn check_unmasked(&self, tensor: &Tensor) -> Result<()> {
        match self.awaits_mask {
            true => Err(tensor
                .invalid("its mask was for the rows before the resize; set a new one, or `None`")),
            false => Ok(()),
        }
    }
}

/// What takes the place of the weights. They wait in the stash meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Swap {
    Average,
    /// The evaluation weights, in the tensors whose rule has such.
    Evaluation,
    /// The weights themselves again.
    Back,
}

#[derive(Debug)]
pub struct Run<H> {
    pub(crate) description: Description,
    /// In the order of the description's tensors.
    pub(crate) records: Vec<Record<H>>,
    /// The elements of all tensors, so that adding one need not count them again.
    pub(crate) elements: u64,
    /// The converter's notes in the last checkpoint loaded, which the next save passes on.
    pub(crate) origin: Option<serde_json::Value>,
    /// Whether a load has written some arrays, but not all.
    pub(crate) half_loaded: bool,
    /// The last swap.
    pub(crate) swapped: Swap,
    /// From a load until the next step: the tensors whose weights it left to the caller to restore.
    pub(crate) awaits_weights: FxHashSet<TensorId>,
}

impl<H> Run<H> {
    pub(crate) fn tensors(&self) -> impl Iterator<Item = (usize, &Tensor, &Record<H>)> {
        let pairs = self.description.tensors.iter().zip(&self.records).enumerate();
        pairs.map(|(position, (tensor, record))| (position, tensor, record))
    }

    /// The positions of the tensors that `pick` chooses.
    pub(crate) fn positions(&self, pick: impl Fn(&Tensor, &Record<H>) -> bool) -> Vec<usize> {
        self.tensors()
            .filter(|(_, tensor, record)| pick(tensor, record))
            .map(|(at, ..)| at)
            .collect()
    }

    /// The lots of the tensors at `positions` that hold memory.
    pub(crate) fn lots(&self, positions: &[usize]) -> Vec<(Lot, Vec<usize>)> {
        let trained = positions.iter().copied().filter(|&at| self.records[at].has_state).collect();
        vec![
            (Lot::Tensor, positions.to_vec()),
            (Lot::State, trained),
            (Lot::Copies, positions.to_vec()),
        ]
    }

    /// How the tensor's evaluation weights follow from its state, if they are not just its weights.
    pub(crate) fn evaluation(&self, position: usize) -> Option<Evaluation> {
        let rule = &self.description.group_of(&self.description.tensors[position]).rule;
        rule.spec().evaluation.filter(|_| self.records[position].has_state)
    }

    /// For a call that needs the training weights. `action` says what it does.
    pub(crate) fn check_unswapped(&self, action: &'static str) -> Result<()> {
        match self.swapped {
            Swap::Average => Err(Error::AverageSwappedIn(action)),
            Swap::Evaluation => Err(Error::EvaluationWeightsSwappedIn(action)),
            Swap::Back => Ok(()),
        }
    }

    /// Every step and every save goes through this, so that a mix of two runs goes no further.
    pub(crate) fn check_whole(&self, action: &'static str) -> Result<()> {
        if self.half_loaded {
            return Err(Error::HalfLoaded("the last load failed midway".into()));
        }
        self.check_unswapped(action)
    }

    /// The error for a step in which borrowed tensors would silently sit out, because the caller
    /// has never given any of them gradients. `remedy` says how to give them.
    pub(crate) fn check_needs_no_grads(&self, remedy: &str) -> Result<()> {
        let waits = |(_, tensor, record): &(_, &Tensor, &Record<H>)| {
            Array::Grads.is_borrowed(tensor.storage)
                && !record.settings.frozen
                && tensor.elements() > 0
        };
        match self.tensors().find(waits) {
            Some((_, tensor, _)) => Err(tensor
                .invalid(format!("its gradients are borrowed, and none were given; {remedy}"))),
            None => Ok(()),
        }
    }

    /// Takes out the tensors at `positions`, which ascend.
    pub(crate) fn remove(&mut self, positions: &[usize]) {
        let tensors = &self.description.tensors;
        self.elements -= positions.iter().map(|&at| tensors[at].elements()).sum::<u64>();
        self.description.remove(positions);
        remove_at(&mut self.records, positions);
    }

    /// Takes the description that a resize has led to.
    pub(crate) fn replace_description(&mut self, description: Description) {
        (self.elements, self.description) = (description.elements(), description);
    }
}
