//! Allocates the arrays that the optimizer owns. Many tensors share a bank, whose buffers one
//! dispatch can bind whole.

use std::ops::Range;
use std::sync::{Arc, Weak};

use rustc_hash::{FxHashMap, FxHashSet};

use super::device::Gpu;
use super::faults;
use super::range::{ALIGNMENT, BufferRange};
use super::scratch::Scratch;
use super::variant::state_buffer;
use crate::error::{Error, Result};
use crate::limits;
use crate::model::description::Description;
use crate::model::layout::{Array, Coding, Layout, Lot, PerArray, Span};
use crate::optimizer::memory;
use crate::optimizer::memory::Usage;

/// Segments are multiples of this, which keeps every array of the next one aligned.
const SEGMENT_UNIT: u64 = 128;
/// A bank for tensors that are added later has at least this many bytes to spare in each buffer,
/// so that tensors which come one by one still share dispatches.
const MIN_SPARE: u64 = 64 << 10;
/// It spares at most this share of what its lot holds already.
const SPARE_DIVISOR: u64 = 50;

/// The buffers of one lot, for some tensors.
pub(super) type Bank = [Option<wgpu::Buffer>; 2];
type Sizes = [u64; 2];

fn buffer_of(layout: &Layout, array: Array) -> usize {
    match array {
        Array::Grads => 1,
        // The moments of columns lie with those of the rows.
        Array::State(slot @ 1..)
            if layout[Array::State(slot - 1)].is_some_and(Coding::is_pooled) =>
        {
            buffer_of(layout, Array::State(slot - 1))
        }
        Array::State(slot) => state_buffer(Array::STATE.map(|array| layout[array].is_some()), slot),
        _ => 0,
    }
}

/// As much of one lot of a tensor as fits a bank.
#[derive(Debug)]
pub(super) struct Segment {
    pub elements: Range<u64>,
    pub bank: Arc<Bank>,
    /// The lot's arrays.
    pub layout: Layout,
    offsets: PerArray<u32>,
    scratch_bytes: u32,
}

/// The array that a pool's scratch memory follows.
fn last_pooled(layout: &Layout) -> Option<Array> {
    Array::STATE.into_iter().rfind(|&array| layout[array].is_some_and(Coding::is_pooled))
}

impl Segment {
    /// The buffer of one of its arrays, and the byte at which `element` lies there.
    pub fn locate(&self, array: Array, element: u64) -> (&wgpu::Buffer, u64) {
        let buffer = self.bank[buffer_of(&self.layout, array)].as_ref();
        let before = self.layout.bytes(array, element - self.elements.start);
        (
            buffer.expect("a bank has a buffer for each array"),
            u64::from(self.offsets[array]) + before,
        )
    }

    /// Where those of `elements` lie that it holds.
    pub fn range(&self, array: Array, elements: &Range<u64>) -> Option<BufferRange> {
        let (start, end) =
            (elements.start.max(self.elements.start), elements.end.min(self.elements.end));
        let bytes = |element| self.layout.bytes(array, element - self.elements.start);
        let size = (start < end).then(|| bytes(end) - bytes(start)).filter(|&size| size > 0)?;
        let (buffer, offset) = self.locate(array, start);
        Some(BufferRange::new(buffer, offset, size))
    }

    /// The byte at which the scratch memory of its pool starts.
    pub fn scratch(&self) -> u32 {
        let end = |array| self.locate(array, self.elements.end).1.next_multiple_of(16);
        last_pooled(&self.layout).map_or(0, end) as u32
    }

    pub fn request(&self) -> Request {
        let scratch_bytes = self.scratch_bytes.into();
        Request { elements: self.elements.clone(), layout: self.layout, scratch_bytes }
    }
}

/// What a segment is to hold.
pub(super) struct Request {
    pub elements: Range<u64>,
    pub layout: Layout,
    pub scratch_bytes: u64,
}

/// Appends a segment to a bank of `sizes`: the new sizes, and where each array starts.
fn append(mut sizes: Sizes, request: &Request) -> (Sizes, PerArray<u32>) {
    let Request { elements, layout, scratch_bytes } = request;
    let offsets = PerArray::from_fn(|array| {
        let Some(coding) = layout[array] else { return 0 };
        let size = &mut sizes[buffer_of(layout, array)];
        // Callers bind some arrays themselves; the others only need whole quads.
        let handed_out = matches!(array, Array::Weights | Array::Grads | Array::Average);
        let start = size.next_multiple_of(if handed_out { ALIGNMENT } else { 16 });
        *size = start + coding.bytes(elements.end - elements.start).next_multiple_of(16);
        start as u32
    });
    if let Some(array) = last_pooled(layout) {
        sizes[buffer_of(layout, array)] += scratch_bytes;
    }
    (sizes, offsets)
}

/// The segments that one lot of a tensor needs. All lots are cut alike, so that the ranges of the
/// average can take the place of those of the weights. A pool is in the first segment.
pub(super) fn requests(
    gpu: &Gpu,
    description: &Description,
    position: usize,
    lot: Lot,
) -> Result<impl Iterator<Item = Request> + use<>> {
    let tensor = &description.tensors[position];
    let all = description.layout(tensor);
    let layouts = Lot::ALL.map(|lot| all.owned(lot, tensor.storage).unpooled());
    let sizes = |layout, len, scratch_bytes| {
        append([0; 2], &Request { elements: 0..len, layout, scratch_bytes }).0
    };
    let fits = |len| {
        layouts.iter().flat_map(|&of| sizes(of, len, 0)).all(|size| size <= gpu.binding_limit())
    };
    let (layout, total) = (all.owned(lot, tensor.storage), tensor.elements());
    let pool = description.group_of(tensor).rule.pool(&tensor.shape).filter(|_| lot == Lot::State);
    let scratch_bytes = pool.map_or(0, |pool| Scratch::of(pool).bytes());
    if let Some(array) = last_pooled(&layout) {
        let bytes = sizes(layout, total, scratch_bytes)[buffer_of(&layout, array)];
        limits::check(bytes, gpu.binding_limit(), || {
            format!("the pooled moments of tensor {:?}, {bytes} bytes in one binding,", tensor.name)
        })?;
    }
    let longest = match fits(total) || layouts[lot as usize].codings().next().is_none() {
        true => total.max(1),
        // The largest number of units that fits, found bit by bit.
        false => (0..u32::BITS)
            .rev()
            .map(|bit| SEGMENT_UNIT << bit)
            .fold(0, |len, more| if fits(len + more) { len + more } else { len }),
    };
    let end = if layout.codings().next().is_some() { total } else { 0 };
    Ok((0..end).step_by(longest as usize).map(move |start| {
        let layout = if start == 0 { layout } else { layout.unpooled() };
        Request { elements: start..end.min(start + longest), layout, scratch_bytes }
    }))
}

/// Where a tensor's arrays are.
#[derive(Debug, Default)]
pub struct GpuHome {
    /// For each [`Lot`], its segments in order.
    pub(super) lots: [Vec<Segment>; Lot::ALL.len()],
    /// Weights, then gradients.
    pub(super) lent: [Option<BufferRange>; 2],
    pub(super) mask: Option<BufferRange>,
    /// Whether it has been added or resized, and no gradients have been bound since.
    pub(super) awaits_grads: bool,
    /// Whether it has been set aside, and nothing has been bound since.
    pub(super) is_aside: bool,
}

impl GpuHome {
    /// The ranges that hold `span`, in order. A borrowed array must be bound.
    pub(super) fn ranges(&self, description: &Description, span: &Span) -> Vec<BufferRange> {
        if let Some(Some(lent)) = self.lent.get(span.array.index()) {
            let wanted = description.byte_range(span);
            return vec![BufferRange::new(
                &lent.buffer,
                lent.offset + wanted.start,
                wanted.end - wanted.start,
            )];
        }
        let segments = self.lots[span.array.lot() as usize].iter();
        segments.filter_map(|segment| segment.range(span.array, &span.elements)).collect()
    }

    /// The segment of `lot` that holds `element`, if the tensor has the lot.
    pub(super) fn segment(&self, lot: Lot, element: u64) -> Option<&Segment> {
        let segments = &self.lots[lot as usize];
        segments.get(segments.partition_point(|segment| segment.elements.end <= element))
    }
}

/// The banks of one lot.
#[derive(Debug, Default)]
struct Shelf {
    banks: Vec<Arc<Bank>>,
    bytes: u64,
    /// The bank that has room to spare, and how much of it is taken.
    open: (Weak<Bank>, Sizes),
}

#[derive(Debug, Default)]
pub(super) struct Store {
    shelves: [Shelf; Lot::ALL.len()],
    buffers: FxHashSet<wgpu::Buffer>,
}

fn sizes(bank: &Bank) -> Sizes {
    bank.each_ref().map(|buffer| buffer.as_ref().map_or(0, wgpu::Buffer::size))
}

impl Store {
    pub fn bytes(&self) -> u64 {
        self.shelves.iter().map(|shelf| shelf.bytes).sum()
    }

    pub fn holds(&self, buffer: &wgpu::Buffer) -> bool {
        self.buffers.contains(buffer)
    }

    /// A zeroed segment for each request. With `grows`, they may share banks with earlier and later
    /// ones. `label` names an allocation of that many bytes.
    pub fn place(
        &mut self,
        gpu: &Gpu,
        lot: Lot,
        requests: Vec<Request>,
        grows: bool,
        label: impl Fn(u64) -> String,
    ) -> Result<Vec<Segment>> {
        let (shelf, limit) = (&mut self.shelves[lot as usize], gpu.binding_limit());
        let open = shelf.open.0.upgrade().filter(|_| grows);
        // Without an open bank, the first of these stays empty.
        let (mut used, mut room) = match &open {
            Some(bank) => (vec![shelf.open.1], sizes(bank)),
            None => (vec![[0; 2]], [0; 2]),
        };
        let mut places = Vec::with_capacity(requests.len());
        for request in &requests {
            let add = |sizes| append(sizes, request);
            if add(used[used.len() - 1]).0.into_iter().zip(room).any(|(size, room)| size > room) {
                used.push([0; 2]);
                room = [limit; 2];
            }
            let (bank, offsets) = (used.len() - 1, add(used[used.len() - 1]));
            used[bank] = offsets.0;
            places.push((bank, offsets.1));
        }

        let (last, total) = (used.len() - 1, used[1..].iter().flatten().sum());
        // A software adapter's buffers are host memory, which is promised freely in small pieces.
        if gpu.is_software() && !memory::could_hold(total) {
            return Err(Error::OutOfMemory { what: label(total) });
        }
        let has_spare = grows && shelf.bytes > 0;
        let spare =
            if has_spare { MIN_SPARE.max(shelf.bytes / SPARE_DIVISOR / 16 * 16) } else { 0 };
        let mut banks = vec![open];
        for (index, &sizes) in used.iter().enumerate().skip(1) {
            let size = |size: u64| if index == last { limit.min(size + spare) } else { size };
            let create = |used| {
                (used > 0).then(|| {
                    gpu.storage("fusestep tensors", size(used), wgpu::BufferUsages::empty())
                })
            };
            banks.push(Some(Arc::new(faults::guarded_now(&gpu.device, &label(total), || {
                Ok(sizes.map(create))
            })?)));
        }
        for bank in banks[1..].iter().flatten() {
            shelf.bytes += sizes(bank).iter().sum::<u64>();
            shelf.banks.push(bank.clone());
            self.buffers.extend(bank.iter().flatten().cloned());
        }
        if let Some(bank) = banks[last].as_ref().filter(|_| has_spare) {
            shelf.open = (Arc::downgrade(bank), used[last]);
        }
        let segment = |(request, (bank, offsets)): (Request, (usize, _))| Segment {
            elements: request.elements,
            bank: banks[bank].clone().expect("a bank with a segment exists"),
            layout: request.layout,
            offsets,
            scratch_bytes: request.scratch_bytes as u32,
        };
        Ok(requests.into_iter().zip(places).map(segment).collect())
    }

    /// Destroys the banks that no segment is in. A range that was handed out then fails where it
    /// is bound, instead of reaching memory that the optimizer no longer uses.
    pub fn sweep(&mut self) {
        for shelf in &mut self.shelves {
            for bank in shelf.banks.extract_if(.., |bank| Arc::strong_count(bank) == 1) {
                for buffer in bank.iter().flatten() {
                    shelf.bytes -= buffer.size();
                    self.buffers.remove(buffer);
                    buffer.destroy();
                }
            }
        }
    }

    /// The banks of `lot` whose segments should move, so that their unused memory comes back.
    pub fn wasteful<'a>(
        &self,
        lot: Lot,
        segments: impl Iterator<Item = &'a Segment>,
    ) -> FxHashSet<*const Bank> {
        let mut used = FxHashMap::<_, Sizes>::default();
        for segment in segments {
            let sizes = used.entry(Arc::as_ptr(&segment.bank)).or_default();
            *sizes = append(*sizes, &segment.request()).0;
        }
        let usage = |bank: &Arc<Bank>| {
            let used = used.get(&Arc::as_ptr(bank)).map_or(0, |used| used.iter().sum());
            (Arc::as_ptr(bank), Usage { used, size: sizes(bank).iter().sum() })
        };
        memory::wasteful(self.shelves[lot as usize].banks.iter().map(usage)).collect()
    }
}
