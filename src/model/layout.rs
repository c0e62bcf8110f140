//! The arrays that make up a tensor, and their sizes.

use std::ops::{Index, IndexMut, Range};

use super::description::{Description, Group, GroupId, Storage, Tensor, TensorId};
use crate::error::{Error, Result};
use crate::formats::format::Format;
use crate::formats::int8::BLOCK;

/// One of a tensor's arrays. The order is that of the shader's `Chunk`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Array {
    Weights,
    Grads,
    First,
    Second,
    Third,
    Master,
    Average,
    /// One word for each block of 8-bit state.
    Scales,
}

impl Array {
    pub(crate) const ALL: [Self; 8] = [
        Self::Weights,
        Self::Grads,
        Self::First,
        Self::Second,
        Self::Third,
        Self::Master,
        Self::Average,
        Self::Scales,
    ];
    pub(crate) const STATE: [Self; 3] = [Self::First, Self::Second, Self::Third];

    /// For weights and gradients, which are the arrays that can be lent.
    pub(crate) fn bytes_label(self) -> &'static str {
        if self == Self::Weights { "bytes of weights" } else { "bytes of gradients" }
    }

    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Weights => "weights",
            Self::Grads => "gradients",
            Self::Master => "master weights",
            Self::Average => "average",
            Self::First | Self::Second | Self::Third | Self::Scales => "state",
        }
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

    fn index(&self, array: Array) -> &T {
        &self.0[array as usize]
    }
}

impl<T> IndexMut<Array> for PerArray<T> {
    fn index_mut(&mut self, array: Array) -> &mut T {
        &mut self.0[array as usize]
    }
}

/// How an array is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Coding {
    Float(Format),
    /// A byte an element, padded with zeros to whole blocks.
    Codes,
    Scales,
}

impl Coding {
    /// The size of that many elements, which is also the offset of the next one.
    pub fn bytes(self, elements: u64) -> u64 {
        let block = BLOCK as u64;
        match self {
            Self::Float(format) => elements * format.size() as u64,
            Self::Codes => elements.next_multiple_of(block),
            Self::Scales => elements.div_ceil(block) * 4,
        }
    }
}

/// The arrays that a tensor has.
pub(crate) type Layout = PerArray<Option<Coding>>;

/// Some elements of one array. For 8-bit state they start at a block.
#[derive(Clone, Debug)]
pub struct Span {
    pub(crate) tensor: TensorId,
    pub(crate) array: Array,
    pub(crate) elements: Range<u64>,
}

impl Storage {
    pub(crate) fn borrows(self, array: Array) -> bool {
        matches!(
            (self, array),
            (Self::Borrowed, Array::Weights) | (Self::Borrowed | Self::BorrowedGrads, Array::Grads)
        )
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
}

impl Description {
    /// The bytes in each array of a tensor that has that many elements in `group`.
    pub fn array_bytes(&self, group: GroupId, elements: u32) -> Result<ArrayBytes> {
        let layout = self.group_layout(self.group(group)?);
        let bytes = |array: Array| layout[array].map(|coding| coding.bytes(elements.into()));
        let updated = Array::ALL.into_iter().filter(|&array| array != Array::Grads);
        Ok(ArrayBytes {
            grads: bytes(Array::Grads).unwrap_or(0),
            updated: updated.filter_map(bytes).collect(),
        })
    }

    pub(crate) fn layout(&self, tensor: &Tensor) -> Layout {
        self.group_layout(self.group_of(tensor))
    }

    pub(crate) fn group_layout(&self, group: &Group) -> Layout {
        let (precision, keeps) = (group.precision, group.rule.spec().keeps);
        let wide = Coding::Float(Format::F32);
        let moment = precision.state.elementwise().map_or(Coding::Codes, Coding::Float);
        Layout::from_fn(|array| match array {
            Array::Weights => Some(Coding::Float(precision.params)),
            Array::Grads => Some(Coding::Float(precision.grads)),
            Array::First => keeps[0].then_some(moment),
            Array::Second => keeps[1].then_some(moment),
            Array::Third => keeps[2].then_some(wide),
            Array::Master => precision.has_master().then_some(wide),
            Array::Average => self.options.ema_decay.map(|_| wide),
            Array::Scales => (keeps[0] && moment == Coding::Codes).then_some(Coding::Scales),
        })
    }

    /// The arrays that the optimizer allocates.
    pub(crate) fn owned_layout(&self, tensor: &Tensor) -> Layout {
        let layout = self.layout(tensor);
        Layout::from_fn(|array| layout[array].filter(|_| !tensor.storage.borrows(array)))
    }

    /// The coding of an array that the tensor is known to have.
    pub(crate) fn coding(&self, id: TensorId, array: Array) -> Coding {
        self.layout(&self.tensors[id.0])[array].expect("callers ask only for arrays in the layout")
    }

    pub(crate) fn whole(&self, tensor: TensorId, array: Array) -> Span {
        Span { tensor, array, elements: 0..self.tensors[tensor.0].elements() }
    }

    /// Where `span` lies within its array.
    pub(crate) fn byte_range(&self, span: &Span) -> Range<u64> {
        let coding = self.coding(span.tensor, span.array);
        coding.bytes(span.elements.start)..coding.bytes(span.elements.end)
    }

    /// The word that fills an array before its first step.
    pub(crate) fn initial_word(&self, tensor: &Tensor, array: Array) -> u32 {
        let initial = self.group_of(tensor).rule.spec().initial_second as f32;
        match (array, self.layout(tensor)[array]) {
            (Array::Second, Some(Coding::Float(format))) => {
                bytemuck::pod_read_unaligned(&format.encode(&[initial; 2])[..4])
            }
            _ => 0,
        }
    }
}

impl Tensor {
    pub(crate) fn check_borrows(&self, array: Array) -> Result<()> {
        if self.storage.borrows(array) {
            return Ok(());
        }
        Err(self.invalid(format!(
            "the optimizer owns its {}; to lend them, describe it with another `Storage`",
            array.label()
        )))
    }

    /// The error for borrowed weights that a step needs and lacks.
    pub(crate) fn weights_missing(&self) -> Error {
        self.invalid("its weights are borrowed, and none were given; give them in every step in which it has a gradient, and in every step with `ema_decay`")
    }
}
