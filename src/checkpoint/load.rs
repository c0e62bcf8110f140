//! Matches a checkpoint to an optimizer, checks everything, and only then writes.

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::container::invalid;
use super::{Checkpoint, SavedTensor, Weights};
use crate::layout::{Array, Span};
use crate::optimizer::{Change, Setup, block_on};
use crate::transfer::{check_state, check_weights};
use crate::{
    Backend, Description, Error, Format, Group, Optimizer, Result, StateFormat, Tensor, TensorId,
};

/// Values are checked this many at a time, so that the decoded ones stay in the cache.
const CHECKED_PIECE: u64 = 1 << 13;

/// How to load a checkpoint. The default continues the run exactly, or fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LoadOptions {
    /// The weights to load, which the checkpoint must have. The others stay as they are.
    pub weights: Weights,
    /// Round what this optimizer's formats cannot hold, and drop master weights and averages that
    /// it has no place for. Conversion to f32 loses nothing, and needs no permission.
    pub allow_narrowing: bool,
    /// Keep this optimizer's rule options, step options, frozen flags and column rates, instead
    /// of taking the saved ones.
    pub keep_options: bool,
}

fn mismatch(tensor: &Tensor, problem: impl ToString) -> Error {
    Error::CheckpointMismatch { tensor: tensor.name.clone(), problem: problem.to_string() }
}

/// A tensor of the optimizer, and the saved one of the same name.
struct Pair<'a> {
    id: TensorId,
    tensor: &'a Tensor,
    group: &'a Group,
    saved: &'a SavedTensor,
    saved_group: &'a Group,
    loads_weights: bool,
}

/// Where the contents of one of the optimizer's arrays come from.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Stored,
    FullWeights(Format),
    /// For an average and a master weight, zero bits mean that there is none.
    Zeros,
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
        if self.converts_state() && own.state != StateFormat::F32 {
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

    fn converts_state(&self) -> bool {
        self.saved_group.precision.state != self.group.precision.state
            && (self.saved.has(Array::First) || self.saved.has(Array::Second))
    }

    fn source(&self, array: Array) -> Option<Source> {
        let params = self.group.precision.params;
        let same_params = self.saved_group.precision.params == params;
        let (stored, has_weights) = (self.saved.has(array), self.saved.has_weights());
        match array {
            Array::Grads => None,
            Array::Weights if !self.loads_weights => None,
            Array::Weights if same_params => Some(Source::Stored),
            Array::Weights => Some(Source::FullWeights(params)),
            Array::Master if has_weights && !(stored && same_params) => {
                Some(Source::FullWeights(Format::F32))
            }
            Array::Master | Array::Average if !stored => Some(Source::Zeros),
            Array::Master | Array::Average => Some(Source::Stored),
            // The moments are then converted together.
            _ if self.converts_state() => None,
            _ => Some(Source::Stored),
        }
    }

    /// The checksum vouches for the bytes, not for their writer, and a conversion may overflow.
    fn check_values(&self, checkpoint: &Checkpoint, description: &Description) -> Result<()> {
        let converts_weights = matches!(self.source(Array::Weights), Some(Source::FullWeights(_)));
        let elements = self.tensor.elements();
        let check_piece = |piece: u64| {
            let start = piece * CHECKED_PIECE;
            let elements = start..elements.min(start + CHECKED_PIECE);
            let span = Span { tensor: self.id, array: Array::Weights, elements };
            if converts_weights {
                check_weights(description, &span, &checkpoint.full_weights(self.saved, &span))?;
            }
            let state = checkpoint.state(self.saved, &span);
            check_state(description, &span, state.each_ref().map(Vec::as_slice))
        };
        (0..elements.div_ceil(CHECKED_PIECE))
            .into_par_iter()
            .try_for_each(check_piece)
            .map_err(invalid)
    }
}

fn pair_up<'a>(
    description: &'a Description,
    checkpoint: &'a Checkpoint,
    options: LoadOptions,
) -> Result<Vec<Pair<'a>>> {
    let mut unpaired: FxHashMap<_, _> =
        checkpoint.tensors().map(|saved| (&saved.0.name, saved)).collect();
    let pair = |(id, tensor): (_, &'a Tensor)| {
        let found = unpaired.remove(&tensor.name);
        let (twin, saved) = found.ok_or_else(|| mismatch(tensor, "is not in the checkpoint"))?;
        if twin.shape != tensor.shape {
            let problem = format_args!(
                "was saved with the shape {:?}, but has {:?}",
                twin.shape, tensor.shape
            );
            return Err(mismatch(tensor, problem));
        }
        let pair = Pair {
            id,
            tensor,
            group: description.group_of(tensor),
            saved,
            saved_group: checkpoint.description.group_of(twin),
            loads_weights: options.weights.include(tensor),
        };
        pair.check_rule()?;
        if pair.loads_weights && !saved.has_weights() {
            // `Weights::None` would leave out the other tensors' weights too.
            let remedy = match checkpoint.tensors.iter().any(SavedTensor::has_weights) {
                true => "describe it as `Storage::Borrowed`, and load with `Weights::Owned`",
                false => "set them, then load with `Weights::None`",
            };
            return Err(mismatch(tensor, format_args!("was saved without its weights; {remedy}")));
        }
        match pair.loss(description).filter(|_| !options.allow_narrowing) {
            Some(loss) => Err(mismatch(
                tensor,
                format_args!("does not fit: {loss}; load with `allow_narrowing` to accept that"),
            )),
            None => Ok(pair),
        }
    };
    let pairs = description.tensors().map(pair).collect::<Result<_>>()?;
    match checkpoint.tensors().find(|(tensor, _)| unpaired.contains_key(&tensor.name)) {
        Some((extra, _)) => Err(mismatch(extra, "is in the checkpoint, but not in the optimizer")),
        None => Ok(pairs),
    }
}

/// `description` with the saved options. Groups are matched through their tensors.
fn saved_setup(
    description: &Description,
    checkpoint: &Checkpoint,
    pairs: &[Pair],
) -> Result<Setup> {
    let mut description = description.clone();
    let mut first_members = vec![None; description.groups.len()];
    for pair in pairs {
        let group = pair.tensor.group.0;
        let first: &Pair = first_members[group].get_or_insert(pair);
        if first.saved_group.rule != pair.saved_group.rule {
            let problem = format_args!(
                "shares a group with {:?}, but was saved with other options; separate them, or load with `keep_options`",
                first.tensor.name
            );
            return Err(mismatch(pair.tensor, problem));
        }
        description.groups[group].rule = pair.saved_group.rule;
    }
    if let Some(mut options) = checkpoint.options() {
        // Whether there is an average was settled when the memory was allocated.
        let own_decay = description.options.ema_decay;
        options.ema_decay = own_decay.and(options.ema_decay.or(own_decay));
        description.options = options;
    }
    description.check()?;
    Ok(Setup {
        description,
        frozen: pairs.iter().map(|pair| pair.saved.frozen).collect(),
        column_rates: pairs.iter().map(|pair| pair.saved.column_rates.clone()).collect(),
    })
}

impl<B: Backend> Optimizer<B> {
    /// Continues from `checkpoint`, whose tensors are matched by name. Everything is checked
    /// before anything changes. Gradients and masks stay as they are.
    pub fn load_from(&mut self, checkpoint: &Checkpoint, options: LoadOptions) -> Result<()> {
        block_on(self.load_from_async(checkpoint, options))
    }

    /// [`load_from`](Self::load_from) for a browser.
    pub async fn load_from_async(
        &mut self,
        checkpoint: &Checkpoint<'_>,
        options: LoadOptions,
    ) -> Result<()> {
        let description = self.description().clone();
        let pairs = pair_up(&description, checkpoint, options)?;
        let takes_options = !options.keep_options;
        let setup =
            takes_options.then(|| saved_setup(&description, checkpoint, &pairs)).transpose()?;
        for pair in pairs.iter().filter(|pair| pair.loads_weights) {
            self.backend.check_access(&description, pair.id, Array::Weights, true)?;
        }
        pairs.par_iter().try_for_each(|pair| pair.check_values(checkpoint, &description))?;
        // In a browser, the blocking form fails here, while nothing has changed.
        self.backend.read_status().await?;

        for pair in &pairs {
            self.load_tensor(checkpoint, pair)?;
        }
        if let Some(setup) = setup {
            self.setup = setup;
            self.backend.changed(Change::Numbers);
            self.backend.changed(Change::Work);
        }
        let counts: Vec<_> = pairs.iter().map(|pair| pair.saved.step).collect();
        self.backend.write_counts(0, &counts)?;
        self.backend.write_status(&checkpoint.progress.status(&self.setup.description.options))?;
        // A read comes back only once the device has taken all of the above.
        self.backend.read_status().await.map(drop)
    }

    fn load_tensor(&mut self, checkpoint: &Checkpoint, pair: &Pair) -> Result<()> {
        let layout = self.description().layout(pair.tensor);
        for array in Array::ALL.into_iter().filter(|&array| layout[array].is_some()) {
            let Some(source) = pair.source(array) else { continue };
            for span in self.description().whole(pair.id, array).pieces() {
                let mut write =
                    |bytes: &[u8]| self.backend.write(&self.setup.description, &span, bytes);
                match source {
                    Source::Stored => write(checkpoint.stored(pair.saved, &span))?,
                    Source::FullWeights(format) => {
                        write(&format.encode(&checkpoint.full_weights(pair.saved, &span)))?;
                    }
                    Source::Zeros => write(&vec![0; span.len() * size_of::<f32>()])?,
                }
            }
        }
        if pair.converts_state() {
            for span in self.description().whole(pair.id, Array::First).pieces() {
                let state = checkpoint.state(pair.saved, &span);
                self.write_state_span(&span, state.each_ref().map(Vec::as_slice))?;
            }
        }
        Ok(())
    }
}
