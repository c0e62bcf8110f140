//! Sorts the sites of a plan into dispatches.
//!
//! Every dispatch costs a launch and a barrier. So where tensors have a buffer each, a dispatch
//! binds as many of those buffers as the device allows, and each chunk picks its own.

use rustc_hash::FxHashMap;

use super::device::Gpu;
use super::plan::{BankBuffers, Site, Window};
use super::range::BufferRange;
use super::variant::{Pass, Variant};

/// Storage buffers that every kernel binds: the one it reports to, and the plan.
const TABLE_BINDINGS: u32 = 2;

pub(super) struct Dispatch {
    pub variant: Variant,
    /// In the order of [`Variant::bindings`]. A slot that no site takes is `None`.
    pub bindings: Vec<Option<BufferRange>>,
    /// As in its sites, unless it measures.
    pub iteration: Option<usize>,
}

/// Where a site is in one pass.
#[derive(Clone, Copy)]
pub(super) struct Seat {
    pub dispatch: usize,
    /// For its weights and its gradients.
    pub slots: [u32; 2],
}

/// The windows of weights and of gradients that a pass binds for one site.
type Windows<'a> = [Option<Window<'a>>; 2];

/// What the sites of one dispatch have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Kind<'a> {
    variant: Variant,
    /// Those of [`Variant::bank_buffers`].
    banks: BankBuffers<'a>,
    mask: Option<Window<'a>>,
    /// Pieces of one tensor add to the same sums, so they take turns.
    turn: usize,
    iteration: Option<usize>,
}

struct Batch<'a> {
    kind: Kind<'a>,
    windows: [Vec<Window<'a>>; 2],
}

impl<'a> Batch<'a> {
    /// The slots to give that many windows. They take few values, and so do the pipelines.
    fn slots(&self, gpu: &Gpu, [weights, grads]: [usize; 2]) -> [u32; 2] {
        let fixed = Variant { slots: [0; 2], ..self.kind.variant }.bindings();
        let scratch = u32::from(self.kind.iteration.is_some());
        let free = gpu.storage_bindings() - TABLE_BINDINGS - scratch - fixed[0] - fixed[1];
        match (weights as u32, grads as u32) {
            (2.., 2..) => [free / 2; 2],
            (2.., grads) => [free - grads, grads],
            (weights, 2..) => [weights, free - weights],
            single => single.into(),
        }
    }

    fn slot_of(&self, role: usize, window: Window) -> Option<usize> {
        self.windows[role].iter().position(|&bound| bound == window)
    }

    fn has_room(&self, gpu: &Gpu, windows: Windows) -> bool {
        let mut counts = self.windows.each_ref().map(Vec::len);
        for (role, window) in windows.into_iter().enumerate() {
            let Some(window) = window.filter(|&new| self.slot_of(role, new).is_none()) else {
                continue;
            };
            let writes = self.kind.variant.pass != Pass::Measure;
            // Writable bindings may not overlap.
            if writes && self.windows.iter().flatten().any(|bound| bound.overlaps(window)) {
                return false;
            }
            counts[role] += 1;
        }
        self.slots(gpu, counts)
            .into_iter()
            .zip(counts)
            .all(|(slots, count)| count <= slots as usize)
    }

    fn add(&mut self, windows: Windows<'a>) -> [u32; 2] {
        std::array::from_fn(|role| {
            let Some(window) = windows[role] else { return 0 };
            let slot = self.slot_of(role, window).unwrap_or_else(|| {
                self.windows[role].push(window);
                self.windows[role].len() - 1
            });
            slot as u32
        })
    }

    fn dispatch(&self, gpu: &Gpu) -> Dispatch {
        let slots = self.slots(gpu, self.windows.each_ref().map(Vec::len));
        let variant = Variant { slots, ..self.kind.variant };
        let mut bindings = Vec::from_iter(self.kind.mask.map(|mask| Some(mask.range())));
        bindings.extend(self.kind.banks.into_iter().flatten().map(BufferRange::whole).map(Some));
        for (windows, slots) in self.windows.iter().zip(slots) {
            bindings.extend((0..slots as usize).map(|slot| windows.get(slot).map(Window::range)));
        }
        Dispatch { variant, bindings, iteration: self.kind.iteration }
    }
}

/// Adds the dispatches of one pass, and returns each site's seat in them. `variant` says which
/// kernel takes a site, if any.
pub(super) fn batch_sites(
    gpu: &Gpu,
    sites: &[Site],
    variant: impl Fn(&Site) -> Option<Variant>,
    dispatches: &mut Vec<Dispatch>,
) -> Vec<Option<Seat>> {
    let mut batches: Vec<Batch> = Vec::new();
    let (mut filling, mut seated) = (FxHashMap::default(), FxHashMap::default());
    let mut seats = Vec::with_capacity(sites.len());
    for site in sites {
        let Some(variant) = variant(site) else {
            seats.push(None);
            continue;
        };
        let measures = variant.pass == Pass::Measure;
        let kind = Kind {
            variant,
            banks: site.banks.map(|buffer| buffer.filter(|_| !measures)),
            mask: site.mask,
            turn: if variant.pass == Pass::Sum { site.turn } else { 0 },
            iteration: site.iteration.filter(|_| !measures),
        };
        let windows =
            [site.windows[0].filter(|_| !measures), site.windows[1].filter(|_| !variant.shared)];
        let seat = seated.entry((kind, windows)).or_insert_with(|| {
            let joins = site.elements <= gpu.largest_batched();
            let roomy = filling
                .get(&kind)
                .copied()
                .filter(|&index: &usize| joins && batches[index].has_room(gpu, windows));
            let index = roomy.unwrap_or_else(|| {
                filling.extend(joins.then_some((kind, batches.len())));
                batches.push(Batch { kind, windows: Default::default() });
                batches.len() - 1
            });
            Seat { dispatch: dispatches.len() + index, slots: batches[index].add(windows) }
        });
        seats.push(Some(*seat));
    }
    dispatches.extend(batches.iter().map(|batch| batch.dispatch(gpu)));
    seats
}

impl Gpu {
    /// Picking a binding costs a little at every access. Past this many elements, that outweighs
    /// a launch. A software adapter pays far more, because it walks through every branch.
    fn largest_batched(&self) -> u64 {
        if self.is_software() { 1 << 11 } else { 1 << 22 }
    }
}
