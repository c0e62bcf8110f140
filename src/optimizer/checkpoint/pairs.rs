//! Matches a checkpoint's tensors to an optimizer's, and refuses those that do not fit.

use super::saved::{Checkpoint, SavedTensor, Weights};
use crate::error::{Error, Result};
use crate::formats::format::{Format, StateFormat};
use crate::model::description::Description;
use crate::model::group::Group;
use crate::model::layout::Array;
use crate::model::tensor::Tensor;
use crate::optimizer::unmatched::Unmatched;

/// How to load a checkpoint. The default continues the run exactly, or fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LoadOptions {
    /// The weights to load. The others stay as they are.
    pub weights: Weights,
    /// Round what this optimizer's formats cannot hold, and drop master weights and averages that
    /// it has no place for. Conversion to f32 loses nothing, and needs no permission.
    pub allow_narrowing: bool,
    /// Keep this optimizer's rule options, step options, frozen flags and column rates, instead
    /// of taking the saved ones.
    pub keep_options: bool,
    /// Start this optimizer's schedule from its first step, instead of at the saved position. All
    /// step counts go on, and so do the bias corrections.
    pub restart_schedule: bool,
}

impl Unmatched {
    pub(super) fn check_empty(&self) -> Result<()> {
        let (tensor, problem) = match (self.missing.first(), self.extra.first()) {
            (Some(tensor), _) => (tensor, "is not in the checkpoint"),
            (_, Some(tensor)) => (tensor, "is in the checkpoint, but not in the optimizer"),
            _ => return Ok(()),
        };
        let problem = format!("{problem}; to load the tensors that both have, use `load_matching`");
        Err(Error::CheckpointMismatch { tensor: tensor.clone(), problem })
    }
}

pub(super) fn mismatch(tensor: &Tensor, problem: impl ToString) -> Error {
    Error::CheckpointMismatch { tensor: tensor.name.clone(), problem: problem.to_string() }
}

/// A tensor of the optimizer, and the saved one of the same name.
pub(super) struct Pair<'a> {
    /// Its position in the optimizer.
    pub position: usize,
    pub tensor: &'a Tensor,
    pub group: &'a Group,
    pub saved: &'a SavedTensor,
    pub saved_tensor: &'a Tensor,
    pub saved_group: &'a Group,
    pub loads_weights: bool,
}

impl Pair<'_> {
    fn check_rule(&self) -> Result<()> {
        let [saved, own] = [self.saved_group, self.group].map(|group| group.rule.state_label());
        if saved == own {
            return Ok(());
        }
        Err(mismatch(self.tensor, format_args!("was saved by the rule {saved}, but has {own}")))
    }

    /// What loading would lose.
    fn loss(&self, description: &Description) -> Option<String> {
        let (saved, own) = (self.saved_group.precision, self.group.precision);
        let keeps_digits = own.has_master() || (own.params == Format::F32 && self.loads_weights);
        if self.converts_state() && ![saved.state, StateFormat::F32].contains(&own.state) {
            Some(format!("its {} state would be rounded to {}", saved.state, own.state))
        } else if self.loads_weights && saved.params != own.params && !keeps_digits {
            Some(format!("its {} weights would be rounded to {}", saved.params, own.params))
        } else if saved.has_master() && !keeps_digits {
            Some("its master weights would be dropped".into())
        } else if self.saved.has_average() && description.options.ema_decay.is_none() {
            Some("its average would be dropped, as `ema_decay` is not set".into())
        } else {
            None
        }
    }

    pub fn converts_state(&self) -> bool {
        let recodes = self.saved.has(Array::Scales)
            && self.saved.signed_code != self.group.rule.declaration().signed_code();
        (recodes || self.saved_group.precision.state != self.group.precision.state)
            && Array::STATE.into_iter().any(|array| self.saved.has(array))
    }
}

/// For each of the checkpoint's tensors, its pair if the optimizer has one of that name.
pub(super) fn pair_up<'a>(
    description: &'a Description,
    checkpoint: &'a Checkpoint,
    options: LoadOptions,
) -> Result<(Vec<Option<Pair<'a>>>, Unmatched)> {
    let mut unmatched = Unmatched::default();
    let mut pairs: Vec<_> = checkpoint.tensors().map(|_| None).collect();
    for (own, tensor) in description.tensors.iter().enumerate() {
        let Some(position) = checkpoint.description.position_named(&tensor.name) else {
            unmatched.missing.push(tensor.name.clone());
            continue;
        };
        let (twin, saved) =
            (&checkpoint.description.tensors[position], &checkpoint.tensors[position]);
        if twin.shape != tensor.shape {
            let problem = format_args!(
                "was saved with the shape {:?}, but has {:?}; take its shape from `Checkpoint::tensors` or, to start it afresh, add it only after `load_matching`",
                twin.shape, tensor.shape
            );
            return Err(mismatch(tensor, problem));
        }
        let pair = Pair {
            position: own,
            tensor,
            group: description.group_of(tensor),
            saved,
            saved_tensor: twin,
            saved_group: checkpoint.description.group_of(twin),
            loads_weights: options.weights.include(tensor)
                || (options.weights == Weights::Auto && saved.has_weights()),
        };
        pair.check_rule()?;
        if pair.loads_weights && !saved.has_weights() {
            // `Weights::None` would leave out the other tensors' weights too.
            let remedy = match checkpoint.tensors.iter().any(SavedTensor::has_weights) {
                true => "describe it as `Storage::Borrowed`, and load with `Weights::Auto`",
                false => "set them, then load with `Weights::None`",
            };
            return Err(mismatch(tensor, format_args!("was saved without its weights; {remedy}")));
        }
        if let Some(loss) = pair.loss(description).filter(|_| !options.allow_narrowing) {
            let problem =
                format_args!("does not fit: {loss}; load with `allow_narrowing` to accept that");
            return Err(mismatch(tensor, problem));
        }
        pairs[position] = Some(pair);
    }
    let extra = checkpoint.tensors().zip(&pairs).filter(|(_, pair)| pair.is_none());
    unmatched.extra = extra.map(|((tensor, _), _)| tensor.name.clone()).collect();
    Ok((pairs, unmatched))
}
