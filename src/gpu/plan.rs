//! Cuts tensors into pieces that fit their bindings, and sorts the pieces by those bindings.

use rustc_hash::FxHashMap;

use super::device::Gpu;
use super::muon::batches::Batches;
use super::parts::Parts;
use super::pool::{Placed, PoolEntry};
use super::range::{ALIGNMENT, BufferRange};
use super::store::GpuHome;
use super::variant::Variant;
use crate::formats::int8::BLOCK;
use crate::model::layout::{Lot, PerArray};
use crate::optimizer::run::Run;

/// Neighbouring windows overlap by this much, so that a block of elements always fits one.
const SLACK: u64 = ALIGNMENT;

/// A run of one tensor that lies within one dispatch's bindings.
pub(super) struct Piece {
    pub tensor: usize,
    pub start: u64,
    pub len: u64,
    pub site: usize,
    /// Where it begins in each binding, in bytes.
    pub offsets: PerArray<u64>,
    pub mask_offset: u64,
    /// Its tensor's pool.
    pub pool: Option<PoolEntry>,
}

/// The buffers that a kernel binds whole, with `None` after the last.
pub(super) type BankBuffers<'a> = [Option<&'a wgpu::Buffer>; 3];

/// The pieces that need the same kernel and the same bindings.
pub(super) struct Site<'a> {
    /// It has no slots yet.
    pub variant: Variant,
    pub banks: BankBuffers<'a>,
    /// For the variant's roles.
    pub windows: [Option<Window<'a>>; 2],
    pub mask: Option<Window<'a>>,
    /// Under a rule that iterates, the pieces' place in [`Batches::list`].
    pub iteration: Option<usize>,
    pub elements: u64,
    /// For pieces with a pool, how many of their tensor's pieces come before.
    pub turn: usize,
}

#[derive(Default)]
pub(super) struct Plan<'a> {
    /// In the order of tensors and elements.
    pub pieces: Vec<Piece>,
    pub sites: Vec<Site<'a>>,
    pub batches: Batches,
}

/// The part of a buffer that is bound. Windows lie on a fixed grid, so neighbours share them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Window<'a> {
    buffer: &'a wgpu::Buffer,
    start: u64,
    end: u64,
}

impl Window<'_> {
    pub fn range(&self) -> BufferRange {
        BufferRange::new(self.buffer, self.start, self.end - self.start)
    }

    pub fn overlaps(&self, other: Window) -> bool {
        self.buffer == other.buffer && self.start < other.end && other.start < self.end
    }
}

/// A byte of a buffer.
#[derive(Clone, Copy)]
struct Place<'a> {
    buffer: &'a wgpu::Buffer,
    byte: u64,
}

impl<'a> Place<'a> {
    fn within(range: &'a BufferRange, bytes: u64) -> Self {
        Self { buffer: &range.buffer, byte: range.offset + bytes }
    }

    /// The window of `strides` strides that starts with the stride holding this place.
    fn window(self, limit: u64, stride: u64, strides: u64) -> Window<'a> {
        let size = self.buffer.size() & !3;
        if size <= limit {
            return Window { buffer: self.buffer, start: 0, end: size };
        }
        let start = self.byte - self.byte % stride;
        Window { buffer: self.buffer, start, end: size.min(start + strides * stride + SLACK) }
    }

    fn full_window(self, limit: u64) -> Window<'a> {
        self.window(limit, limit - SLACK, 1)
    }
}

/// Writable bindings may not overlap. So within one buffer, weights and gradients get windows
/// of half the size, and share one where those would touch.
fn windows(places: [Option<Place>; 2], limit: u64) -> [Option<Window>; 2] {
    let (weights, grads) = match places {
        [Some(weights), Some(grads)] if weights.buffer == grads.buffer => (weights, grads),
        _ => return places.map(|place| Some(place?.full_window(limit))),
    };
    let stride = (limit - SLACK) / 2 / ALIGNMENT * ALIGNMENT;
    if (weights.byte / stride).abs_diff(grads.byte / stride) > 1 {
        return [weights, grads].map(|place| Some(place.window(limit, stride, 1)));
    }
    [Some(Place { byte: weights.byte.min(grads.byte), ..weights }.window(limit, stride, 2)); 2]
}

/// Pieces with equal keys share a site. The numbers are one that stands for a variant, which is
/// quicker to hash, the turn, and the batch of an iteration.
type Key<'a> =
    ([usize; 2], Option<usize>, BankBuffers<'a>, [Option<Window<'a>>; 2], Option<Window<'a>>);

struct Planner<'a> {
    limit: u64,
    plan: Plan<'a>,
    sites: FxHashMap<Key<'a>, usize>,
}

/// One tensor as the planner sees it.
struct Subject<'a> {
    position: usize,
    elements: u64,
    home: &'a GpuHome,
    variant: &'a Variant,
    variant_number: usize,
    pool: Option<PoolEntry>,
}

impl<'a> Planner<'a> {
    /// Adds the longest piece that starts at `start`, and returns its end.
    fn add_piece(&mut self, subject: &Subject<'a>, start: u64, turn: usize) -> u64 {
        let Subject { home, variant, .. } = *subject;
        let (mut offsets, mut left) = (PerArray::default(), subject.elements - start);
        let mut owned = PerArray::<Option<Place>>::default();
        for segment in Lot::ALL.into_iter().filter_map(|lot| home.segment(lot, start)) {
            for (array, _) in segment.layout.codings().filter(|&(array, _)| variant.uses(array)) {
                let (buffer, byte) = segment.locate(array, start);
                (owned[array], offsets[array]) = (Some(Place { buffer, byte }), byte);
                left = left.min(segment.elements.end - start);
            }
        }
        let roles = variant.roles().map(|(array, format)| (array, format.size() as u64));
        let places = roles.map(|(array, size)| match home.lent.get(array.index()) {
            Some(Some(range)) if variant.uses(array) => Some(Place::within(range, start * size)),
            _ => owned[array],
        });
        let windows = windows(places, self.limit);
        let bound = (0..2).filter_map(|role| Some((roles[role], places[role]?, windows[role]?)));
        let mut room = u64::MAX;
        for ((array, size), place, window) in bound.clone() {
            offsets[array] = place.byte - window.start;
            room = room.min((window.end - place.byte) / size);
        }
        let (mut mask, mut mask_offset, row_len) = (None, 0, u64::from(variant.row_len));
        if let Some(range) = home.mask.as_ref().filter(|_| variant.masked) {
            let place = Place::within(range, start / row_len * 4);
            let window = *mask.insert(place.full_window(self.limit));
            mask_offset = place.byte - window.start;
            room = room.min((window.end - place.byte) / 4 * row_len - start % row_len);
        }
        let len = if left <= room { left } else { room - room % BLOCK as u64 };

        let shared = windows[0] == windows[1];
        let whole_quads = |((_, size), place, window): ((_, u64), Place, Window)| {
            place.byte.is_multiple_of(4 * size)
                && place.byte + len.next_multiple_of(4) * size <= window.end
        };
        // One binding has one type of vector.
        let aligned = (!shared || roles[0].1 == roles[1].1) && bound.into_iter().all(whole_quads);
        let mut banks = BankBuffers::default();
        let pool_buffer = subject.pool.and_then(|_| Some((Lot::State, variant.pool_buffer()?)));
        for (buffer, (lot, index)) in banks.iter_mut().zip(variant.bank_buffers()) {
            let element = if pool_buffer == Some((lot, index)) { 0 } else { start };
            *buffer = home.segment(lot, element).and_then(|segment| segment.bank[index].as_ref());
        }

        let sites = &mut self.plan.sites;
        let iteration = self.plan.batches.places.get(&subject.position).map(|place| place.batch);
        let site = *self
            .sites
            .entry(([subject.variant_number, turn], iteration, banks, windows, mask))
            .or_insert_with(|| {
                sites.push(Site {
                    variant: Variant { shared, ..*variant },
                    banks,
                    windows,
                    mask,
                    iteration,
                    elements: 0,
                    turn,
                });
                sites.len() - 1
            });
        sites[site].variant.aligned &= aligned;
        sites[site].variant.quads_in_rows &=
            subject.pool.is_none_or(|pool| pool.columns.is_multiple_of(4));
        sites[site].elements += len;
        self.plan.pieces.push(Piece {
            tensor: subject.position,
            start,
            len,
            site,
            offsets,
            mask_offset,
            pool: subject.pool,
        });
        start + len
    }
}

/// Every array that `parts` use is allocated or bound.
pub(super) fn make_plan<'a>(gpu: &Gpu, run: &'a Run<GpuHome>, parts: &'a Parts) -> Plan<'a> {
    let mut planner =
        Planner { limit: gpu.binding_limit(), plan: Plan::default(), sites: FxHashMap::default() };
    planner.plan.pieces.reserve(parts.len());
    let matrices = run.description.tensors.iter().zip(parts).enumerate().filter_map(
        |(position, (tensor, part))| {
            part.as_ref().filter(|variant| variant.config.iterates() && tensor.elements() > 0)?;
            Some((
                position,
                tensor.matrix_shape(),
                run.description.group_of(tensor).rule.spec().iteration?,
            ))
        },
    );
    planner.plan.batches = Batches::new(gpu, matrices);
    let (mut numbers, mut last) = (FxHashMap::default(), None);
    for ((position, tensor, record), part) in run.tensors().zip(parts) {
        let Some(variant) = part else { continue };
        // Neighbours mostly have the same variant.
        last.take_if(|(last, _)| *last != variant);
        let (_, variant_number) = *last.get_or_insert_with(|| {
            let next = numbers.len();
            (variant, *numbers.entry(variant).or_insert(next))
        });
        let subject = Subject {
            position,
            elements: tensor.elements(),
            home: &record.home,
            variant,
            variant_number,
            pool: variant.config.pools.then(|| Some(Placed::of(run, position)?.entry)).flatten(),
        };
        let (mut start, mut turn) = (0, 0);
        while start < subject.elements {
            start = planner.add_piece(&subject, start, turn);
            turn += usize::from(subject.pool.is_some());
        }
    }
    planner.plan
}
