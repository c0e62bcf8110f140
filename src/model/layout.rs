//! The arrays that make up a tensor, and their sizes.

use std::ops::{Index, IndexMut, Range};

use super::group::Group;
use super::options::StepOptions;
use super::tensor::Storage;
use crate::formats::format::{Format, StateFormat};
use crate::formats::int8::BLOCK;
use crate::rules::declaration::{MAX_ARRAYS, StateArray};

/// One of a tensor's arrays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Array {
    Weights,
    Grads,
    /// By its place in the rule's declaration.
    State(usize),
    /// One word for each block of 8-bit state.
    Scales,
    Master,
    Average,
    /// The training weights, while others have taken their place.
    Stash,
}

impl Array {
    pub(crate) const ALL: [Self; 9] = [
        Self::Weights,
        Self::Grads,
        Self::State(0),
        Self::State(1),
        Self::State(2),
        Self::Scales,
        Self::Master,
        Self::Average,
        Self::Stash,
    ];
    pub(crate) const STATE: [Self; MAX_ARRAYS] = [Self::State(0), Self::State(1), Self::State(2)];
    /// The arrays that a caller can lend.
    pub(crate) const LENDABLE: [Self; 2] = [Self::Weights, Self::Grads];

    /// Its place in [`ALL`](Self::ALL).
    #[inline(always)]
    pub(crate) const fn index(self) -> usize {
        match self {
            Self::Weights => 0,
            Self::Grads => 1,
            Self::State(slot) => 2 + slot,
            Self::Scales => 5,
            Self::Master => 6,
            Self::Average => 7,
            Self::Stash => 8,
        }
    }

    pub(crate) fn lot(self) -> Lot {
        match self {
            Self::Weights | Self::Grads => Lot::Tensor,
            Self::State(_) | Self::Scales => Lot::State,
            Self::Master | Self::Average => Lot::Copies,
            Self::Stash => Lot::Stash,
        }
    }

    /// For an array that can be lent.
    pub(crate) fn bytes_label(self) -> &'static str {
        if self == Self::Weights { "bytes of weights" } else { "bytes of gradients" }
    }

    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Weights | Self::Stash => "weights",
            Self::Grads => "gradients",
            Self::Master => "master weights",
            Self::Average => "average",
            Self::State(_) | Self::Scales => "state",
        }
    }

    pub(crate) fn is_borrowed(self, storage: Storage) -> bool {
        matches!(
            (storage, self),
            (Storage::Borrowed, Self::Weights)
                | (Storage::Borrowed | Storage::BorrowedGrads, Self::Grads)
        )
    }
}

/// Arrays of a tensor that are allocated together, and freed together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lot {
    /// Weights and gradients.
    Tensor,
    /// The rule's state. A tensor gets it when it first trains.
    State,
    /// The f32 copies of the weights: the master weights and the average.
    Copies,
    Stash,
}

impl Lot {
    pub(crate) const ALL: [Self; 4] = [Self::Tensor, Self::State, Self::Copies, Self::Stash];

    pub(crate) fn arrays(self) -> impl Iterator<Item = Array> + Clone {
        Array::ALL.into_iter().filter(move |array| array.lot() == self)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PerArray<T>(pub [T; Array::ALL.len()]);

impl<T> PerArray<T> {
    pub fn from_fn(value: impl FnMut(Array) -> T) -> Self {
        Self(Array::ALL.map(value))
    }
}

impl<T> Index<Array> for PerArray<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, array: Array) -> &T {
        &self.0[array.index()]
    }
}

impl<T> IndexMut<Array> for PerArray<T> {
    #[inline(always)]
    fn index_mut(&mut self, array: Array) -> &mut T {
        &mut self.0[array.index()]
    }
}

/// How an array is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Coding {
    Float(Format),
    /// A byte an element, padded with zeros to whole blocks.
    Codes,
    Scales,
    /// That many moments of rows or columns, in f32. They all go with the tensor's first element,
    /// so a tensor can be cut anywhere, and they stay in one piece.
    Pooled(u32),
}

impl Coding {
    /// How `array` is stored in a group with the state format `format`.
    #[inline(always)]
    pub fn of_state(array: &StateArray, format: StateFormat) -> Self {
        Self::of_format(if array.stays_f32 { StateFormat::F32 } else { format })
    }

    #[inline(always)]
    pub fn of_format(format: StateFormat) -> Self {
        match format.elementwise() {
            Some(format) => Self::Float(format),
            None => Self::Codes,
        }
    }

    /// The size of that many elements, which is also the offset of the next one.
    #[inline]
    pub fn bytes(self, elements: u64) -> u64 {
        let block = BLOCK as u64;
        match self {
            Self::Float(format) => elements * format.size() as u64,
            Self::Codes => elements.next_multiple_of(block),
            Self::Scales => elements.div_ceil(block) * 4,
            Self::Pooled(len) => elements.min(1) * 4 * u64::from(len),
        }
    }

    /// The bytes of one element, which for scales and pooled moments is less than one.
    #[inline(always)]
    pub fn element_size(self) -> usize {
        match self {
            Self::Float(format) => format.size(),
            Self::Codes => 1,
            Self::Scales | Self::Pooled(_) => 0,
        }
    }

    /// The format of its values, if they are floats.
    pub fn format(self) -> Option<Format> {
        match self {
            Self::Float(format) => Some(format),
            Self::Pooled(_) => Some(Format::F32),
            Self::Codes | Self::Scales => None,
        }
    }

    pub fn is_pooled(self) -> bool {
        matches!(self, Self::Pooled(_))
    }

    /// Which of the array's values go with these elements.
    pub fn indices(self, elements: &Range<u64>) -> Range<usize> {
        let index = |element| if self.is_pooled() { self.bytes(element) / 4 } else { element };
        index(elements.start) as usize..index(elements.end) as usize
    }

    pub fn byte_range(self, elements: &Range<u64>) -> Range<u64> {
        self.bytes(elements.start)..self.bytes(elements.end)
    }

    /// The word that fills an array with `value`. For 8-bit state the value is zero.
    pub fn word(self, value: f64) -> u32 {
        match self {
            Self::Float(format) => {
                bytemuck::pod_read_unaligned(&format.encode(&[value as f32; 2])[..4])
            }
            Self::Codes | Self::Scales | Self::Pooled(_) => 0,
        }
    }
}

/// The arrays that a tensor can have.
pub(crate) type Layout = PerArray<Option<Coding>>;

impl Layout {
    /// For a tensor without a pool.
    pub fn new(group: &Group, options: &StepOptions) -> Self {
        let (precision, wide) = (group.precision, Coding::Float(Format::F32));
        let state =
            group.rule.arrays().map(|array| Some(Coding::of_state(array?, precision.state)));
        Self::from_fn(|array| match array {
            Array::Weights | Array::Stash => Some(Coding::Float(precision.params)),
            Array::Grads => Some(Coding::Float(precision.grads)),
            Array::State(slot) => state[slot],
            Array::Scales => state.contains(&Some(Coding::Codes)).then_some(Coding::Scales),
            Array::Master => precision.has_master().then_some(wide),
            Array::Average => options.ema_decay.map(|_| wide),
        })
    }

    pub fn of_tensor(group: &Group, options: &StepOptions, shape: &[usize]) -> Self {
        let mut layout = Self::new(group, options);
        if let Some((pooling, pool)) = group.rule.pooling().zip(group.rule.pool(shape)) {
            let [rows, columns] = pool.moments().map(|len| Coding::Pooled(len as u32));
            layout[Array::State(pooling.slot)] = Some(rows);
            layout[Array::State(pooling.slot + 1)] = pool.is_factored.then_some(columns);
        }
        layout
    }

    /// The arrays that every part of the tensor has.
    pub fn unpooled(&self) -> Self {
        Self::from_fn(|array| self[array].filter(|coding| !coding.is_pooled()))
    }

    /// The arrays of `lot` that the optimizer allocates.
    pub fn owned(&self, lot: Lot, storage: Storage) -> Self {
        Self::from_fn(|array| {
            self[array].filter(|_| array.lot() == lot && !array.is_borrowed(storage))
        })
    }

    /// The arrays that are there.
    pub fn codings(&self) -> impl Iterator<Item = (Array, Coding)> + Clone + use<> {
        Array::ALL.into_iter().zip(self.0).filter_map(|(array, coding)| Some((array, coding?)))
    }

    /// The bytes of that many elements in `array`, or zero if it is not there.
    pub fn bytes(&self, array: Array, elements: u64) -> u64 {
        self[array].map_or(0, |coding| coding.bytes(elements))
    }
}

/// Some elements of one array. For 8-bit state they start at a block.
#[derive(Clone, Debug)]
pub struct Span {
    /// The tensor's position in its description.
    pub(crate) tensor: usize,
    pub(crate) array: Array,
    pub(crate) elements: Range<u64>,
}

impl Span {
    /// Cuts it up, which bounds the scratch memory of a conversion.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = Span> + use<> {
        const PIECE: u64 = 1 << 22;
        let Self { tensor, array, elements: Range { start, end } } = *self;
        let piece =
            move |start: u64| Span { tensor, array, elements: start..end.min(start + PIECE) };
        (start..end).step_by(PIECE as usize).map(piece)
    }

    pub(crate) fn of(&self, array: Array) -> Span {
        Span { array, ..self.clone() }
    }

    pub(crate) fn len(&self) -> usize {
        self.indices().len()
    }

    pub(crate) fn indices(&self) -> Range<usize> {
        self.elements.start as usize..self.elements.end as usize
    }
}

/// The sizes of the arrays that a step goes through.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ArrayBytes {
    /// The gradients, which it reads.
    pub grads: u64,
    /// The weights, then each array of state, master weights and average. It reads and writes them.
    pub updated: Vec<u64>,
    /// For each pass that only reads before the update, how many of `updated` it reads besides the
    /// gradients.
    pub early_reads: Vec<usize>,
}
