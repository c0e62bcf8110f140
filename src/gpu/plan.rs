//! Cuts tensors into pieces that fit their bindings, and sorts the pieces into dispatches.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::range::{Claim, check_overlap};
use super::shader::{Recipe, Rows, Variant};
use super::store::{BANK_BUFFERS, Bank, Home, Segment};
use super::{ALIGNMENT, BufferRange, Gpu};
use crate::formats::int8::BLOCK;
use crate::layout::{Array, Layout, PerArray};
use crate::optimizer::Setup;
use crate::{Description, Result, Storage, Tensor, TensorId};

/// Neighbouring windows overlap by this much, so that a block of elements always fits one.
const SLACK: u64 = ALIGNMENT;

/// The buffers of one dispatch: a bank's, then the mask.
pub(super) type Bindings = [Option<BufferRange>; BANK_BUFFERS + 1];

/// A run of one tensor that lies within one dispatch's bindings.
pub(super) struct Piece {
    pub tensor: usize,
    pub start: u64,
    pub len: u64,
    pub dispatch: usize,
    /// Where it begins in each binding, in bytes.
    pub offsets: PerArray<u64>,
    pub mask_offset: u64,
}

pub(super) struct Dispatch {
    pub variant: Variant,
    pub bindings: Bindings,
    /// False for tensors that only need their average started.
    pub updates: bool,
}

pub(super) struct Plan {
    /// For each tensor, whether it takes this step.
    pub has_grads: Vec<bool>,
    /// In the order of tensors and elements.
    pub pieces: Vec<Piece>,
    pub dispatches: Vec<Dispatch>,
}

/// The part of a buffer that is bound. Windows lie on a fixed grid, so neighbours share them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Window<'a> {
    buffer: &'a wgpu::Buffer,
    start: u64,
    end: u64,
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
fn windows<'a>(
    weights: Place<'a>,
    grads: Option<Place<'a>>,
    limit: u64,
) -> (Window<'a>, Option<Window<'a>>) {
    let Some(grads) = grads.filter(|grads| grads.buffer == weights.buffer) else {
        return (weights.full_window(limit), grads.map(|grads| grads.full_window(limit)));
    };
    let stride = (limit - SLACK) / 2 / ALIGNMENT * ALIGNMENT;
    if (weights.byte / stride).abs_diff(grads.byte / stride) > 1 {
        return (weights.window(limit, stride, 1), Some(grads.window(limit, stride, 1)));
    }
    let both = Place { byte: weights.byte.min(grads.byte), ..weights }.window(limit, stride, 2);
    (both, Some(both))
}

/// Pieces with equal keys share a dispatch.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key<'a> {
    recipe: usize,
    rows: Rows,
    /// Null for a tensor without state, which can join any bank's neighbours.
    bank: *const Bank,
    weights: Window<'a>,
    grads: Option<Window<'a>>,
    mask: Option<Window<'a>>,
}

struct Planner<'a> {
    gpu: &'a Gpu,
    plan: Plan,
    recipes: Vec<Recipe>,
    dispatches: FxHashMap<Key<'a>, usize>,
}

/// One tensor as the planner sees it.
struct Member<'a, 'b> {
    id: TensorId,
    tensor: &'a Tensor,
    home: &'a Home,
    layout: &'b Layout,
    recipe: usize,
    rows: Rows,
    has_grads: bool,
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
        let row_len = u64::from(member.rows.len);
        let weights = member
            .place(segment, Array::Weights, start)
            .ok_or_else(|| member.tensor.weights_missing())?;
        let grads = member.place(segment, Array::Grads, start).filter(|_| member.has_grads);
        let mask = member
            .home
            .mask
            .as_ref()
            .filter(|_| member.rows.masked)
            .map(|mask| Place::within(mask, start / row_len * 4));
        let (weights_window, grads_window) = windows(weights, grads, limit);
        let mask_window = mask.map(|mask| mask.full_window(limit));

        let mut offsets = PerArray::from_fn(|array| {
            segment.offsets[array] + member.bytes(array, start - segment.elements.start)
        });
        let lanes = [
            (Array::Weights, Some((weights, weights_window))),
            (Array::Grads, grads.zip(grads_window)),
        ];
        let lanes = lanes
            .into_iter()
            .filter_map(|(array, bound)| Some((array, bound?, member.bytes(array, 1))));
        let mut room = u64::MAX;
        for (array, (place, window), size) in lanes.clone() {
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

        let shared = grads_window == Some(weights_window);
        let whole_quads = |(_, (place, window), size): (Array, (Place, Window), u64)| {
            place.byte.is_multiple_of(4 * size)
                && place.byte + len.next_multiple_of(4) * size <= window.end
        };
        let one_type = !shared || member.bytes(Array::Weights, 1) == member.bytes(Array::Grads, 1);
        let aligned = one_type && lanes.into_iter().all(whole_quads);

        let has_state = member.layout.0[Array::First as usize..].iter().any(Option::is_some);
        let bank = if has_state { Arc::as_ptr(&segment.bank) } else { std::ptr::null() };
        let key = Key {
            recipe: member.recipe,
            rows: member.rows,
            bank,
            weights: weights_window,
            grads: grads_window,
            mask: mask_window,
        };
        let dispatch = *self.dispatches.entry(key).or_insert_with(|| {
            let range = |window: Window| {
                BufferRange::new(window.buffer, window.start, window.end - window.start)
            };
            let state = |array: Array| {
                segment.bank[array.binding()].as_ref().filter(|_| has_state).map(BufferRange::whole)
            };
            let bindings = [
                Some(range(weights_window)),
                grads_window.filter(|_| !shared).map(range),
                state(Array::First),
                state(Array::Second),
                state(Array::Third),
                mask_window.map(range),
            ];
            let variant = Variant {
                recipe: self.recipes[member.recipe],
                rows: member.rows,
                shape: self.gpu.shape,
                aligned,
                shared,
            };
            self.plan.dispatches.push(Dispatch { variant, bindings, updates: member.has_grads });
            self.plan.dispatches.len() - 1
        });
        self.plan.dispatches[dispatch].variant.aligned &= aligned;
        self.plan.pieces.push(Piece {
            tensor: member.id.0,
            start,
            len,
            dispatch,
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
                range.as_ref().filter(|_| array == Array::Weights || self.has_grads)
            {
                range.check_size(
                    tensor,
                    array.bytes_label(),
                    self.bytes(array, tensor.elements()),
                )?;
                claims.push(Claim { range, tensor, what: array.label(), written: true });
            }
        }
        if let Some(range) = home.mask.as_ref().filter(|_| self.rows.masked) {
            description.check_mask(self.id, range.size / 4)?;
            if home.lent.iter().flatten().any(|lent| lent.buffer == range.buffer) {
                return Err(tensor.invalid("its mask needs a buffer other than those of its weights and gradients, because a dispatch cannot bind one buffer as both read-only and writable"));
            }
            claims.push(Claim { range, tensor, what: "mask", written: false });
        }
        Ok(())
    }
}

pub(super) fn plan(gpu: &Gpu, setup: &Setup, homes: &[Home]) -> Result<Plan> {
    let description = &setup.description;
    let plan = Plan {
        has_grads: Vec::with_capacity(homes.len()),
        pieces: Vec::with_capacity(homes.len()),
        dispatches: Vec::new(),
    };
    let mut planner = Planner { gpu, plan, recipes: Vec::new(), dispatches: FxHashMap::default() };
    let mut recipes = FxHashMap::default();
    let mut groups = Vec::new();
    for group in &description.groups {
        let recipe = *recipes.entry(Recipe::new(group, &description.options)).or_insert_with_key(
            |&recipe| {
                planner.recipes.push(recipe);
                planner.recipes.len() - 1
            },
        );
        groups.push((recipe, description.group_layout(group)));
    }

    let mut claims = Vec::new();
    for ((id, tensor), home) in description.tensors().zip(homes) {
        let has_grads =
            !setup.frozen[id.0] && (tensor.storage == Storage::Owned || home.lent[1].is_some());
        let (masked, column_rates) =
            (has_grads && home.mask.is_some(), has_grads && setup.column_rates[id.0].is_some());
        let len = if masked || column_rates { tensor.row_len() as u32 } else { 1 };
        let (recipe, ref layout) = groups[tensor.group.0];
        let member = Member {
            id,
            tensor,
            home,
            layout,
            recipe,
            rows: Rows { len, masked, column_rates },
            has_grads,
        };
        member.claim(description, &mut claims)?;
        planner.plan.has_grads.push(has_grads);
        for segment in
            home.segments.iter().filter(|_| has_grads || layout[Array::Average].is_some())
        {
            let mut start = segment.elements.start;
            while start < segment.elements.end {
                start = planner.add_piece(&member, segment, start)?;
            }
        }
    }
    check_overlap(&claims)?;
    Ok(planner.plan)
}
