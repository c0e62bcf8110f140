//! Cuts tensors into pieces that fit their bindings, and sorts the pieces by those bindings.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::backend::ALIGNMENT;
use super::device::Gpu;
use super::range::{BufferRange, Claim, check_overlap};
use super::store::{Bank, Home, Segment};
use super::variant::{Pass, Recipe, Rows, Variant};
use crate::error::Result;
use crate::formats::int8::BLOCK;
use crate::model::description::{Description, Storage, Tensor, TensorId};
use crate::model::layout::{Array, Layout, PerArray};
use crate::optimizer::engine::Setup;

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
}

/// The pieces that need the same kernel and the same windows.
pub(super) struct Site<'a> {
    /// For [`Pass::Update`] or [`Pass::Idle`], without slots.
    pub variant: Variant,
    pub bank: &'a Arc<Bank>,
    pub weights: Option<Window<'a>>,
    pub grads: Option<Window<'a>>,
    pub mask: Option<Window<'a>>,
    pub elements: u64,
}

pub(super) struct Plan<'a> {
    /// For each tensor, whether it takes this step.
    pub has_grads: Vec<bool>,
    /// In the order of tensors and elements.
    pub pieces: Vec<Piece>,
    pub sites: Vec<Site<'a>>,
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

/// Pieces with equal keys share a site.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key<'a> {
    recipe: usize,
    pass: Pass,
    rows: Rows,
    /// Null for a tensor without state, which can join any bank's neighbours.
    bank: *const Bank,
    windows: [Option<Window<'a>>; 2],
    mask: Option<Window<'a>>,
}

struct Planner<'a> {
    gpu: &'a Gpu,
    plan: Plan<'a>,
    sites: FxHashMap<Key<'a>, usize>,
}

/// One tensor as the planner sees it.
struct Member<'a, 'b> {
    id: TensorId,
    tensor: &'a Tensor,
    home: &'a Home,
    layout: &'b Layout,
    /// A number for the recipe of its group, which is quicker to compare.
    recipe: usize,
    variant: Variant,
}

impl<'a> Member<'a, '_> {
    fn bytes(&self, array: Array, elements: u64) -> u64 {
        self.layout[array].map_or(0, |coding| coding.bytes(elements))
    }

    fn place(&self, segment: &'a Segment, array: Array, element: u64) -> Option<Place<'a>> {
        if self.tensor.storage.borrows(array) {
            return Some(Place::within(
                self.home.lent[array as usize].as_ref()?,
                self.bytes(array, element),
            ));
        }
        let byte = segment.offsets[array] + self.bytes(array, element - segment.elements.start);
        Some(Place { buffer: segment.bank[array.binding()].as_ref()?, byte })
    }
}

impl<'a> Planner<'a> {
    /// Adds the longest piece that starts at `start`, and returns its end.
    fn add_piece(
        &mut self,
        member: &Member<'a, '_>,
        segment: &'a Segment,
        start: u64,
    ) -> Result<u64> {
        let limit = self.gpu.binding_limit();
        let Variant { pass, rows, .. } = member.variant;
        let row_len = u64::from(rows.len);
        let places = [Array::Weights, Array::Grads].map(|array| {
            member.place(segment, array, start).filter(|_| member.variant.uses(array))
        });
        if places[0].is_none() && member.variant.uses(Array::Weights) {
            return Err(member.tensor.weights_missing());
        }
        let mask = member.home.mask.as_ref().filter(|_| rows.masked);
        let mask = mask.map(|mask| Place::within(mask, start / row_len * 4));
        let windows = windows(places, limit);
        let mask_window = mask.map(|mask| mask.full_window(limit));

        let mut offsets = PerArray::from_fn(|array| {
            segment.offsets[array] + member.bytes(array, start - segment.elements.start)
        });
        let bound = [Array::Weights, Array::Grads].into_iter().filter_map(|array| {
            let role = array as usize;
            Some((array, places[role]?, windows[role]?, member.bytes(array, 1)))
        });
        let mut room = u64::MAX;
        for (array, place, window, size) in bound.clone() {
            offsets[array] = place.byte - window.start;
            room = room.min((window.end - place.byte) / size);
        }
        let mut mask_offset = 0;
        if let Some((place, window)) = mask.zip(mask_window) {
            mask_offset = place.byte - window.start;
            room = room.min((window.end - place.byte) / 4 * row_len - start % row_len);
        }
        let left = segment.elements.end - start;
        let len = if left <= room { left } else { room - room % BLOCK as u64 };

        let shared = windows[0] == windows[1];
        let whole_quads = |(_, place, window, size): (Array, Place, Window, u64)| {
            place.byte.is_multiple_of(4 * size)
                && place.byte + len.next_multiple_of(4) * size <= window.end
        };
        let one_type = !shared || member.bytes(Array::Weights, 1) == member.bytes(Array::Grads, 1);
        let aligned = one_type && bound.into_iter().all(whole_quads);

        let has_state = member.layout.0[Array::First as usize..].iter().any(Option::is_some);
        let bank = if has_state { Arc::as_ptr(&segment.bank) } else { std::ptr::null() };
        let key = Key { recipe: member.recipe, pass, rows, bank, windows, mask: mask_window };
        let site = *self.sites.entry(key).or_insert_with(|| {
            self.plan.sites.push(Site {
                variant: Variant { shared, ..member.variant },
                bank: &segment.bank,
                weights: windows[0],
                grads: windows[1],
                mask: mask_window,
                elements: 0,
            });
            self.plan.sites.len() - 1
        });
        self.plan.sites[site].variant.aligned &= aligned;
        self.plan.sites[site].elements += len;
        self.plan.pieces.push(Piece {
            tensor: member.id.0,
            start,
            len,
            site,
            offsets,
            mask_offset,
        });
        Ok(start + len)
    }
}

impl<'a> Member<'a, '_> {
    /// Checks what may have changed since the ranges were bound, and lists them.
    fn claim(&self, description: &Description, claims: &mut Vec<Claim<'a>>) -> Result<()> {
        let Self { tensor, home, .. } = *self;
        for (array, range) in [Array::Weights, Array::Grads].into_iter().zip(&home.lent) {
            if let Some(range) =
                range.as_ref().filter(|_| array == Array::Weights || self.variant.uses(array))
            {
                range.check_size(
                    tensor,
                    array.bytes_label(),
                    self.bytes(array, tensor.elements()),
                )?;
                claims.push(Claim { range, tensor, what: array.label(), written: true });
            }
        }
        if let Some(range) = home.mask.as_ref().filter(|_| self.variant.rows.masked) {
            description.check_mask(self.id, range.size / 4)?;
            if home.lent.iter().flatten().any(|lent| lent.buffer == range.buffer) {
                return Err(tensor.invalid("its mask needs a buffer other than those of its weights and gradients, because a dispatch cannot bind one buffer as both read-only and writable"));
            }
            claims.push(Claim { range, tensor, what: "mask", written: false });
        }
        Ok(())
    }
}

pub(super) fn plan<'a>(gpu: &'a Gpu, setup: &'a Setup, homes: &'a [Home]) -> Result<Plan<'a>> {
    let description = &setup.description;
    let plan = Plan {
        has_grads: Vec::with_capacity(homes.len()),
        pieces: Vec::with_capacity(homes.len()),
        sites: Vec::new(),
    };
    let mut planner = Planner { gpu, plan, sites: FxHashMap::default() };
    let (mut numbers, mut groups) = (FxHashMap::default(), Vec::new());
    for group in &description.groups {
        let (recipe, next) = (Recipe::new(group, &description.options), numbers.len());
        groups.push((
            *numbers.entry(recipe).or_insert(next),
            recipe,
            description.group_layout(group),
        ));
    }

    let mut claims = Vec::new();
    for ((id, tensor), home) in description.tensors().zip(homes) {
        let reaches_grads = tensor.storage == Storage::Owned || home.lent[1].is_some();
        let has_grads = reaches_grads && !setup.frozen[id.0];
        let (masked, column_rates) = (home.mask.is_some(), setup.column_rates[id.0].is_some());
        let len = if masked || column_rates { tensor.row_len() as u32 } else { 1 };
        let (number, recipe, ref layout) = groups[tensor.group.0];
        let mut variant = Variant::update(recipe, Rows { len, masked, column_rates }, gpu.shape);
        if !has_grads {
            variant = variant.idle(recipe.zero_grads && reaches_grads);
        }
        let member = Member { id, tensor, home, layout, recipe: number, variant };
        member.claim(description, &mut claims)?;
        planner.plan.has_grads.push(has_grads);
        let has_work = variant.uses(Array::Weights) || variant.uses(Array::Grads);
        for segment in home.segments.iter().filter(|_| has_work) {
            let mut start = segment.elements.start;
            while start < segment.elements.end {
                start = planner.add_piece(&member, segment, start)?;
            }
        }
    }
    check_overlap(&claims)?;
    Ok(planner.plan)
}
