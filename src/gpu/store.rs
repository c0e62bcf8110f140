//! Allocates the arrays that the optimizer owns, in banks that one dispatch can bind whole.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::backend::ALIGNMENT;
use super::device::Gpu;
use super::faults;
use super::range::BufferRange;
use super::variant::Recipe;
use crate::error::{Error, Result};
use crate::model::description::{Description, TensorId};
use crate::model::layout::{Array, Layout, PerArray, Span};
use crate::optimizer::memory;

/// Weights, gradients, first moments, second moments, and everything else in f32.
pub(super) const BANK_BUFFERS: usize = 5;
/// Segments are multiples of this, which keeps every array of the next one aligned.
const SEGMENT_UNIT: u64 = 128;

pub(super) type Bank = [Option<wgpu::Buffer>; BANK_BUFFERS];

impl Array {
    /// Its buffer in a bank, which is also its binding.
    pub(super) fn binding(self) -> usize {
        match self {
            Self::Weights => 0,
            Self::Grads => 1,
            Self::First | Self::Scales => 2,
            Self::Second => 3,
            Self::Third | Self::Master | Self::Average => 4,
        }
    }
}

/// As much of a tensor as fits one bank.
#[derive(Debug)]
pub(super) struct Segment {
    pub elements: Range<u64>,
    pub bank: Arc<Bank>,
    pub offsets: PerArray<u64>,
}

/// Where a tensor's arrays are.
#[derive(Debug, Default)]
pub(super) struct Home {
    pub segments: Vec<Segment>,
    /// Weights, then gradients.
    pub lent: [Option<BufferRange>; 2],
    pub mask: Option<BufferRange>,
}

impl Home {
    /// The ranges that hold `span`, in order. A borrowed array must be bound.
    pub fn ranges(&self, description: &Description, span: &Span) -> Vec<BufferRange> {
        let wanted = description.byte_range(span);
        if let Some(Some(lent)) = self.lent.get(span.array as usize) {
            return vec![BufferRange::new(
                &lent.buffer,
                lent.offset + wanted.start,
                wanted.end - wanted.start,
            )];
        }
        let coding = description.coding(span.tensor, span.array);
        let part = |segment: &Segment| {
            let first = coding.bytes(segment.elements.start);
            let (start, end) =
                (wanted.start.max(first), wanted.end.min(coding.bytes(segment.elements.end)));
            let buffer = segment.bank[span.array.binding()].as_ref().filter(|_| start < end)?;
            Some(BufferRange::new(buffer, segment.offsets[span.array] + start - first, end - start))
        };
        self.segments.iter().filter_map(part).collect()
    }
}

type Sizes = [u64; BANK_BUFFERS];

/// Appends `elements` to a bank of `sizes`: the new sizes, and where each array starts.
fn append(mut sizes: Sizes, layout: &Layout, elements: u64) -> (Sizes, PerArray<u64>) {
    let offsets = PerArray::from_fn(|array| {
        let (size, Some(coding)) = (&mut sizes[array.binding()], layout[array]) else { return 0 };
        // Callers bind some arrays themselves; the others only need whole quads.
        let handed_out = matches!(array, Array::Weights | Array::Grads | Array::Average);
        let start = size.next_multiple_of(if handed_out { ALIGNMENT } else { 16 });
        *size = start + coding.bytes(elements).next_multiple_of(16);
        start
    });
    (sizes, offsets)
}

/// The segments of each of `ids`, zeroed. Tensors that need the same kernel lie together.
pub(super) async fn allocate(
    gpu: &Gpu,
    description: &Description,
    ids: &[TensorId],
) -> Result<Vec<Vec<Segment>>> {
    let limit = gpu.binding_limit();
    let fits = |sizes: Sizes| sizes.iter().all(|&size| size <= limit);
    let mut recipes = FxHashMap::default();
    let mut rank = |group| {
        let next = recipes.len();
        *recipes.entry(Recipe::new(group, &description.options)).or_insert(next)
    };
    let ranks: Vec<_> = description.groups.iter().map(&mut rank).collect();
    let mut order: Vec<_> = (0..ids.len()).collect();
    order.sort_by_key(|&index| ranks[description.tensors[ids[index].0].group.0]);

    let (mut banks, mut placed) = (vec![Sizes::default()], Vec::new());
    for index in order {
        let tensor = &description.tensors[ids[index].0];
        let layout = description.owned_layout(tensor);
        let mut start = 0;
        while start < tensor.elements() {
            let fits_alone = |elements| fits(append(Sizes::default(), &layout, elements).0);
            let mut len = tensor.elements() - start;
            if !fits_alone(len) {
                // The largest number of units that fits, found bit by bit.
                let bits = (0..u32::BITS).rev().map(|bit| SEGMENT_UNIT << bit);
                len =
                    bits.fold(0, |len, more| if fits_alone(len + more) { len + more } else { len });
            }
            if !fits(append(banks[banks.len() - 1], &layout, len).0) {
                banks.push(Sizes::default());
            }
            let bank = banks.len() - 1;
            let offsets;
            (banks[bank], offsets) = append(banks[bank], &layout, len);
            placed.push((index, start..start + len, bank, offsets));
            start += len;
        }
    }

    let total = banks.iter().flatten().sum();
    let what = description.allocation_label(ids, total);
    // A software adapter's buffers are host memory, which is promised freely in small pieces.
    if gpu.is_software() && cfg!(not(target_family = "wasm")) && memory::zeroed(total).is_none() {
        return Err(Error::OutOfMemory { what });
    }
    let mut buffers = Vec::new();
    for sizes in banks {
        let create = |size| {
            (size > 0).then(|| gpu.storage("fusestep tensors", size, wgpu::BufferUsages::empty()))
        };
        buffers
            .push(faults::guarded(&gpu.device, &what, || Ok(Arc::new(sizes.map(create)))).await?);
    }
    let mut segments: Vec<Vec<Segment>> = ids.iter().map(|_| Vec::new()).collect();
    for (index, elements, bank, offsets) in placed {
        segments[index].push(Segment { elements, bank: buffers[bank].clone(), offsets });
    }
    Ok(segments)
}
