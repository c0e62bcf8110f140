//! Checkpoints: safetensors files that hold everything a run needs to go on.

mod container;
#[cfg(not(target_family = "wasm"))]
mod file;
mod load;
mod save;
mod schema;

use std::ops::Range;

use crate::formats::blocks::{self, Moments};
use crate::formats::weights::drop_stale_masters;
use crate::layout::{Array, Coding, PerArray, Span};
use crate::options::{MAX_LOSS_SCALE, MIN_LOSS_SCALE};
use crate::{Description, Format, Result, StepOptions, Tensor, check};
use container::{Entry, Index, check_text_size, invalid};
pub use load::LoadOptions;
pub use schema::Progress;
use schema::{MANIFEST_KEY, Manifest};

/// Which tensors' weights are saved or loaded. State and master weights always are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Weights {
    /// Those that the optimizer owns. Borrowed weights are yours to keep.
    #[default]
    Owned,
    /// Borrowed ones too. Only a GPU optimizer can reach them: they must be bound, in buffers
    /// with the usage `COPY_SRC` to save and `COPY_DST` to load.
    All,
    /// None of them.
    None,
}

impl Weights {
    fn include(self, tensor: &Tensor) -> bool {
        self == Self::All || (self == Self::Owned && !tensor.storage.borrows(Array::Weights))
    }
}

/// A checkpoint whose structure and checksum have been checked.
///
/// Its [description](Self::description) tells the shapes before an optimizer exists, and
/// [`load_from`](crate::Optimizer::load_from) continues from it.
pub struct Checkpoint<'a> {
    file: Box<dyn AsRef<[u8]> + Send + Sync + 'a>,
    version: u32,
    description: Description,
    has_options: bool,
    progress: Progress,
    tensors: Vec<SavedTensor>,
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
    /// Where its arrays are in the file.
    arrays: PerArray<Option<(Coding, Range<usize>)>>,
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

    fn has(&self, array: Array) -> bool {
        self.arrays[array].is_some()
    }

    fn read(
        file: &[u8],
        index: &mut Index,
        description: &Description,
        tensor: &Tensor,
        frozen: bool,
    ) -> Result<Self> {
        let mut layout = description.layout(tensor);
        (layout[Array::Grads], layout[Array::Average]) = (None, Some(Coding::Float(Format::F32)));
        let mut arrays = PerArray::default();
        for array in Array::ALL {
            let Some(coding) = layout[array] else { continue };
            let entry = Entry::array(description, tensor, array, coding);
            let range = match array {
                Array::Weights | Array::Average => index.find(&entry)?,
                _ => Some(index.require(&entry)?),
            };
            arrays[array] = range.map(|range| (coding, range));
        }
        let column_rates = index.find(&Entry::column_rates(tensor))?;
        let column_rates = column_rates.map(|range| floats(Format::F32, &file[range]));
        if let Some(rates) = &column_rates {
            tensor.check_column_rates(rates).map_err(invalid)?;
        }
        let step = bytemuck::pod_read_unaligned(&file[index.require(&Entry::step(tensor))?]);
        Ok(Self { step, frozen, column_rates, arrays })
    }
}

fn floats(format: Format, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / format.size()];
    format.decode(bytes, &mut values);
    values
}

impl<'a> Checkpoint<'a> {
    /// Checks a whole checkpoint, given as a slice or a `Vec`. The arrays are not copied.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'a) -> Result<Self> {
        let file = bytes.as_ref();
        let mut index = Index::read(file)?;
        let shape = index.shape(MANIFEST_KEY).unwrap_or_default().to_vec();
        let manifest = &file[index.require(&Entry::manifest(shape))?];
        check_text_size("manifest", manifest.len() as u64)?;
        let Manifest { options, progress, groups, tensors } = serde_json::from_slice(manifest)
            .map_err(|error| invalid(format_args!("its manifest cannot be read: {error}")))?;
        if groups.is_empty() {
            return Err(invalid("it has no group"));
        }
        let frozen: Vec<_> = tensors.iter().map(|member| member.frozen).collect();
        let tensors = tensors.into_iter().map(Tensor::from).collect();
        let description = Description { options: options.unwrap_or_default(), groups, tensors };
        description.check().map_err(invalid)?;
        // The limits as a step rounds them.
        let [low, high] = [MIN_LOSS_SCALE, MAX_LOSS_SCALE].map(|limit| f64::from(limit as f32));
        check::between("loss_scale", progress.loss_scale.unwrap_or(1.0).into(), low, high)
            .map_err(|problem| invalid(problem.of("progress")))?;

        let read =
            |(tensor, frozen)| SavedTensor::read(file, &mut index, &description, tensor, frozen);
        let tensors = description.tensors.iter().zip(frozen).map(read).collect::<Result<_>>()?;
        index.check_all_found()?;
        let (version, has_options) = (index.version, options.is_some());
        Ok(Self { file: Box::new(bytes), version, description, has_options, progress, tensors })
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

    /// The whole file.
    pub fn as_bytes(&self) -> &[u8] {
        (*self.file).as_ref()
    }

    /// The bytes of `span`'s elements, or none if the array was not saved. The tensor is `saved`,
    /// whatever the id in `span`.
    fn stored(&self, saved: &SavedTensor, span: &Span) -> &[u8] {
        let Some((coding, range)) = saved.arrays[span.array].clone() else { return &[] };
        let at = |element| coding.bytes(element) as usize;
        &self.as_bytes()[range][at(span.elements.start)..at(span.elements.end)]
    }

    /// Empty unless the array was saved element by element.
    fn floats(&self, saved: &SavedTensor, span: &Span) -> Vec<f32> {
        match saved.arrays[span.array] {
            Some((Coding::Float(format), _)) => floats(format, self.stored(saved, span)),
            _ => Vec::new(),
        }
    }

    /// Arrays that the rule lacks are empty.
    fn state(&self, saved: &SavedTensor, span: &Span) -> [Vec<f32>; 3] {
        let mut values = Array::STATE.map(|array| self.floats(saved, &span.of(array)));
        if saved.has(Array::Scales) {
            let [first, second, scales] = [Array::First, Array::Second, Array::Scales]
                .map(|array| self.stored(saved, &span.of(array)));
            [values[0], values[1]] = blocks::decode(Moments { first, second }, scales);
            values.iter_mut().for_each(|values| values.truncate(span.len()));
        }
        values
    }

    /// The saved weights with all their digits.
    fn full_weights(&self, saved: &SavedTensor, span: &Span) -> Vec<f32> {
        let weights = span.of(Array::Weights);
        match saved.arrays[Array::Weights] {
            Some((Coding::Float(format), _)) if saved.has(Array::Master) => {
                let mut values = self.floats(saved, &span.of(Array::Master));
                drop_stale_masters(format, self.stored(saved, &weights), &mut values);
                values
            }
            _ => self.floats(saved, &weights),
        }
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
