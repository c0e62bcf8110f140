//! A checkpoint that has been opened, and what it holds.

use std::ops::Range;
use std::sync::OnceLock;

use super::container::{Container, invalid};
use super::schema::{Manifest, Progress};
use crate::check;
use crate::error::{Error, Result};
use crate::files::header::Entry;
use crate::files::source::{InMemory, Source};
use crate::formats::format::Format;
use crate::formats::int8::SignedCode;
use crate::model::description::Description;
use crate::model::layout::{Array, Coding, Lot, PerArray};
use crate::model::options::{DynamicScale, MAX_LOSS_SCALE, MIN_LOSS_SCALE, StepOptions};
use crate::model::tensor::Tensor;
use crate::optimizer::transfer::read::zeros;
use crate::optimizer::transfer::values::{check_running, check_values};
use crate::rules::declaration::MAX_RUNNING;

/// Which tensors' weights are saved or loaded. State and master weights always are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Weights {
    /// Saves those that the optimizer owns. Loads those, and every borrowed one that the
    /// checkpoint holds.
    #[default]
    Auto,
    /// Only those that the optimizer owns. Borrowed weights are yours to keep.
    Owned,
    /// Borrowed ones too. Only a GPU optimizer can reach them: they must be bound, in buffers
    /// with the usage `COPY_SRC` to save and `COPY_DST` to load.
    All,
    /// None of them.
    None,
}

impl Weights {
    /// Whether the tensor's weights must be in the checkpoint.
    pub(super) fn include(self, tensor: &Tensor) -> bool {
        self == Self::All || (self != Self::None && !Array::Weights.is_borrowed(tensor.storage))
    }
}

/// A checkpoint whose structure and checksum have been checked.
///
/// Its [description](Self::description) tells the shapes before an optimizer exists, and
/// [`load_from`](crate::Optimizer::load_from) continues from it.
pub struct Checkpoint<'a> {
    pub(super) container: Container<'a>,
    pub(super) checksum: u32,
    pub(super) version: u32,
    pub(super) description: Description,
    pub(super) has_options: bool,
    pub(super) progress: Progress,
    pub(super) tensors: Vec<SavedTensor>,
    /// For each group of a converted file, its rate before the schedule, where that is known.
    pub(super) initial_rates: Vec<Option<f64>>,
    /// The options of a converted run's `GradScaler`.
    pub(super) scaler: Option<DynamicScale>,
    pub(super) origin: Option<serde_json::Value>,
    pub(super) cuts: Vec<Cut>,
    /// The CRC of each array in each cut, once the checksum has vouched for them.
    pub(super) piece_sums: OnceLock<Vec<PerArray<u32>>>,
}

/// What a [`Checkpoint`] holds of one tensor.
#[derive(Clone, Debug)]
pub struct SavedTensor {
    /// The steps applied to it.
    pub step: u32,
    /// Whether it was frozen.
    pub frozen: bool,
    /// Its factors on the learning rate.
    pub column_rates: Option<Vec<f32>>,
    /// Its own factor on the learning rate.
    pub lr_scale: f32,
    /// Whether its rule's state was saved, which it has from its first step on.
    pub has_state: bool,
    pub(super) running: [f32; MAX_RUNNING],
    /// Its arrays, each with its position among the container's.
    pub(super) arrays: PerArray<Option<(Coding, usize)>>,
    pub(super) signed_code: SignedCode,
}

impl SavedTensor {
    /// Whether its weights were saved.
    pub fn has_weights(&self) -> bool {
        self.has(Array::Weights)
    }

    /// Whether it has an f32 master copy of its weights.
    pub fn has_master_weights(&self) -> bool {
        self.has(Array::Master)
    }

    /// Whether a moving average was saved.
    pub fn has_average(&self) -> bool {
        self.has(Array::Average)
    }

    pub(super) fn has(&self, array: Array) -> bool {
        self.arrays[array].is_some()
    }

    fn read(
        container: &mut Container,
        description: &Description,
        tensor: &Tensor,
        (frozen, lr_scale): (bool, f32),
        version: u32,
    ) -> Result<Self> {
        let mut layout = description.layout(tensor);
        (layout[Array::Grads], layout[Array::Stash]) = (None, None);
        layout[Array::Average] = Some(Coding::Float(Format::F32));
        let (step, rule) =
            (container.read_word(&Entry::step(tensor))?, description.group_of(tensor).rule);
        // A tensor that has never trained may come without state.
        let holds = |name: &&str| container.get(&Entry::key(tensor, name)).is_some();
        let has_state = step > 0 || rule.state_names().iter().any(holds);
        let mut running = [0.0; MAX_RUNNING];
        for (value, scalar) in
            running.iter_mut().zip(rule.declaration().running()).filter(|_| has_state)
        {
            *value = f32::from_bits(container.read_word(&Entry::running(tensor, scalar))?);
            check_running(tensor, scalar, &[*value]).map_err(invalid)?;
        }
        tensor.check_lr_scale(lr_scale).map_err(invalid)?;
        let mut arrays = PerArray::default();
        for (array, coding) in
            layout.codings().filter(|(array, _)| has_state || array.lot() != Lot::State)
        {
            let entry = Entry::array(description, tensor, array, coding);
            let slot = match array {
                Array::Weights | Array::Average => container.find(&entry)?,
                _ => Some(container.require(&entry)?),
            };
            arrays[array] = slot.map(|slot| (coding, slot));
        }
        let column_rates = match container.find(&Entry::column_rates(tensor))? {
            Some(slot) => Some(Format::F32.decoded(&container.read_whole(slot)?).into_owned()),
            None => None,
        };
        if let Some(rates) = &column_rates {
            tensor.check_column_rates(&rule, rates).map_err(invalid)?;
        }
        // Version 1 has one code for all rules.
        let signed_code =
            if version == 1 { SignedCode::Fine } else { rule.declaration().signed_code() };
        Ok(Self { step, frozen, lr_scale, has_state, running, column_rates, arrays, signed_code })
    }
}

/// The most elements in a piece.
const PIECE: u64 = 1 << 16;

/// Some elements of a saved tensor.
pub(super) struct Cut {
    /// The tensor's position in the checkpoint.
    pub tensor: usize,
    pub elements: Range<u64>,
}

/// Cuts the tensors that have arrays into pieces. `sizes` has the elements of each.
fn cuts(tensors: &[SavedTensor], sizes: impl Iterator<Item = u64>) -> Vec<Cut> {
    let mut cuts = Vec::new();
    for (tensor, (saved, size)) in tensors.iter().zip(sizes).enumerate() {
        if Array::ALL.into_iter().any(|array| saved.has(array)) {
            let piece = |start: u64| Cut { tensor, elements: start..size.min(start + PIECE) };
            cuts.extend((0..size).step_by(PIECE as usize).map(piece));
        }
    }
    cuts
}

impl<'a> Checkpoint<'a> {
    /// Checks a whole checkpoint, given as a slice or a `Vec`. The arrays are not copied.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'a) -> Result<Self> {
        Self::from_source(InMemory(bytes))
    }

    /// Checks a checkpoint that is read piece by piece, from wherever `source` has it.
    pub fn from_source(source: impl Source + 'a) -> Result<Self> {
        Self::unverified(source)?.verified()
    }

    pub(super) fn verified(self) -> Result<Self> {
        self.verify(|_| Ok(())).map(|()| self)
    }

    /// Reads all but the large arrays, and so cannot yet tell whether the checksum holds.
    pub(super) fn unverified(source: impl Source + 'a) -> Result<Self> {
        let mut container = Container::new(Box::new(source))?;
        let Manifest { version, options, progress, groups, tensors, scaler, origin, .. } =
            Manifest::read(&mut container)?;
        let checksum = container.read_word(&Entry::checksum())?;
        if groups.first().is_none_or(Option::is_none) {
            return Err(invalid("it has no first group"));
        }
        let settings: Vec<_> =
            tensors.iter().map(|member| (member.frozen, member.lr_scale.unwrap_or(1.0))).collect();
        let tensors = tensors.into_iter().map(Tensor::from).collect();
        let initial_rates: Vec<_> = groups.iter().map(|saved| saved.as_ref()?.initial_lr).collect();
        let groups = groups.into_iter().map(|saved| Some(saved?.group)).collect();
        let description = Description::of_parts(options.unwrap_or_default(), groups, tensors);
        description.check().map_err(invalid)?;
        // The limits as a step rounds them.
        let [low, high] = [MIN_LOSS_SCALE, MAX_LOSS_SCALE].map(|limit| f64::from(limit as f32));
        check::between("loss_scale", progress.loss_scale.unwrap_or(1.0).into(), low, high)
            .map_err(|problem| invalid(problem.of("progress")))?;
        (initial_rates.iter().flatten().try_for_each(|&rate| check::factor("initial_lr", rate)))
            .map_err(|problem| invalid(problem.of("groups")))?;

        let read = |(tensor, settings)| {
            SavedTensor::read(&mut container, &description, tensor, settings, version)
        };
        let tensors: Vec<_> =
            description.tensors.iter().zip(settings).map(read).collect::<Result<_>>()?;
        container.check_all_found()?;
        Ok(Self {
            cuts: cuts(&tensors, description.tensors.iter().map(Tensor::elements)),
            container,
            checksum,
            version,
            description,
            has_options: options.is_some(),
            progress,
            tensors,
            initial_rates,
            scaler,
            origin,
            piece_sums: OnceLock::new(),
        })
    }

    /// The version of the format that it was written in.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// The saved optimizer's groups, tensors and options, with the same ids and every tensor owned.
    /// If yours are borrowed, take only the shapes from it.
    pub fn description(&self) -> &Description {
        &self.description
    }

    /// The step options. A checkpoint converted from PyTorch has none.
    pub fn options(&self) -> Option<StepOptions> {
        self.has_options.then_some(self.description.options)
    }

    /// How far the run had come.
    pub fn progress(&self) -> Progress {
        self.progress
    }

    /// The tensors, each with what is saved of it.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = (&Tensor, &SavedTensor)> {
        self.description.tensors.iter().zip(&self.tensors)
    }

    /// The file's size in bytes.
    pub fn size(&self) -> u64 {
        self.container.source.size()
    }

    /// The saved weights of the tensor called `name`, from the master copy where there is one.
    /// This is how to restore weights that an optimizer borrows and cannot reach. Like a load, it
    /// refuses weights that are not finite.
    pub fn read_weights(&self, name: &str) -> Result<Vec<f32>> {
        let position = self.description.position_named(name);
        let position = position.filter(|&at| self.tensors[at].has_weights()).ok_or_else(|| {
            Error::InvalidTensor {
                tensor: name.into(),
                problem: "the checkpoint does not hold its weights".into(),
            }
        })?;
        let tensor = &self.description.tensors[position];
        let mut values = zeros(tensor)?;
        self.read_pieces(position..position + 1, |piece| {
            let start = piece.cut.elements.start as usize;
            let weights = piece.full_weights();
            values[start..][..weights.len()].copy_from_slice(&weights);
            Ok(())
        })?;
        let whole = self.description.whole(position, Array::Weights);
        check_values(tensor, &whole, "weights", &values, f32::MIN, f32::MAX).map_err(invalid)?;
        Ok(values)
    }
}

impl std::fmt::Debug for Checkpoint<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Checkpoint")
            .field("progress", &self.progress)
            .field("tensors", &self.tensors.len())
            .finish_non_exhaustive()
    }
}
