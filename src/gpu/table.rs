//! The tables that kernels read: the plan, and the settings. Each struct has a twin of the same
//! fields in the shaders, and a test holds their offsets together.

use bytemuck::{Pod, Zeroable};

use super::batch::{Dispatch, Seat};
use super::device::Gpu;
use super::parts::Parts;
use super::plan::{Piece, Plan};
use super::pool::PoolEntry;
use super::store::GpuHome;
use super::variant::{Pass, Variant};
use crate::error::Result;
use crate::model::layout::Array;
use crate::model::tensor::Tensor;
use crate::optimizer::run::{Record, Run, Swap};

/// A tensor's entry at the start of the plan. Twin: `shaders/settings.wgsl`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct TensorEntry {
    pub group: u32,
    pub has_grads: u32,
    pub name_hash: u32,
    pub lr_scale: f32,
    pub first_sum: u32,
    pub sums: u32,
    pub first_survey: u32,
    pub surveys: u32,
    pub inverse_root: f32,
}

/// A piece's entry in one pass. Twin: `shaders/chunk.wgsl`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct PieceEntry {
    pub tensor: u32,
    pub start: u32,
    pub len: u32,
    pub first_chunk: u32,
    pub first_partial: u32,
    pub weights: u32,
    pub grads: u32,
    pub state_0: u32,
    pub state_1: u32,
    pub state_2: u32,
    pub scales: u32,
    pub master: u32,
    pub average: u32,
    pub mask: u32,
    pub column_rates: u32,
    pub slots: u32,
}

/// Twin: `shaders/chunk.wgsl`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct DispatchEntry {
    pub table: u32,
    pub chunks: u32,
}

/// The plan: each tensor's entry, the column rates, the pieces, each chunk's piece, and room for
/// the sums of each chunk that keeps statistics or surveys.
pub(super) struct Table {
    pub words: Vec<u32>,
    /// How many chunks have gradients to measure.
    pub partials: u32,
    pub dispatches: Vec<DispatchEntry>,
}

const fn words_in<T>() -> usize {
    size_of::<T>() / 4
}

/// The words that follow a piece's entry, in whole vectors.
fn extras(run: &Run<GpuHome>, plan: &Plan, piece: &Piece, variant: &Variant) -> Vec<u32> {
    match variant.pass {
        Pass::Swap(Swap::Evaluation) => {
            let share = run.evaluation(piece.tensor).map_or(0.0, |of| of.share as f32);
            vec![share.to_bits(), 0, 0, 0]
        }
        _ if variant.config.pools => {
            bytemuck::pod_collect_to_vec(&[piece.pool.unwrap_or(PoolEntry::zeroed())])
        }
        _ if variant.config.iterates() => plan.batches.places[&piece.tensor].words.into(),
        _ => Vec::new(),
    }
}

/// A piece has an entry for each pass in which its site has one of `seats`.
pub(super) fn plan_table(
    gpu: &Gpu,
    run: &Run<GpuHome>,
    parts: &Parts,
    plan: &Plan,
    planned: &[Dispatch],
    seats: &[Vec<Option<Seat>>],
) -> Result<Table> {
    let entries = seats.iter().flat_map(|seats| {
        plan.pieces.iter().filter_map(|piece| {
            let seat = seats[piece.site]?;
            let variant = &planned[seat.dispatch].variant;
            let count = piece.len.div_ceil(variant.shape.chunk_elements()) as usize;
            (variant.pass != Pass::Sum || piece.pool.is_some())
                .then_some((piece, seat, variant, count))
        })
    });
    let (mut chunks, mut piece_words, mut sums) = (vec![0; planned.len()], 0, 0);
    for (piece, seat, variant, count) in entries.clone() {
        chunks[seat.dispatch] += count;
        piece_words += words_in::<PieceEntry>() + extras(run, plan, piece, variant).len();
        sums += count * usize::from(variant.config.statistics);
    }
    let rates = run
        .records
        .iter()
        .map(|record| record.settings.column_rates.as_deref().unwrap_or_default());
    // Shaders read the plan as vectors of four words. An empty plan still needs something to bind.
    let first_rate = words_in::<TensorEntry>() * run.records.len().max(1);
    let first_piece =
        (first_rate + rates.clone().map(<[f32]>::len).sum::<usize>()).next_multiple_of(4);
    let first_chunk = first_piece + piece_words;
    let first_sum = (first_chunk + chunks.iter().sum::<usize>()).next_multiple_of(4);
    gpu.check_fits("the table of tensors", 4 * (first_sum + 4 * sums) as u64)?;
    let mut words = vec![0_u32; first_sum + 4 * sums];

    let (mut rates_at, mut end) = (Vec::with_capacity(run.records.len()), first_rate);
    for rates in rates {
        rates_at.push(end as u32);
        words[end..][..rates.len()].copy_from_slice(bytemuck::cast_slice(rates));
        end += rates.len();
    }
    let tensor_entry =
        |((_, tensor, record), part): ((_, &Tensor, &Record<_>), &Option<Variant>)| TensorEntry {
            group: tensor.group.0 as u32,
            has_grads: part.is_some_and(|variant| variant.pass == Pass::Update).into(),
            name_hash: record.name_hash,
            lr_scale: record.settings.lr_scale,
            inverse_root: (tensor.elements().max(1) as f64).sqrt().recip() as f32,
            ..TensorEntry::zeroed()
        };
    let mut tensors: Vec<_> = run.tensors().zip(parts).map(tensor_entry).collect();
    let (mut dispatches, mut table) = (Vec::new(), first_chunk);
    for count in chunks {
        dispatches.push(DispatchEntry { table: table as u32, chunks: 0 });
        table += count;
    }
    // Sums go in the order of tensors, so that no norm depends on their buffers.
    let (mut partials, mut next_sum, mut at) = (0, first_sum as u32 / 4, first_piece);
    for (piece, seat, variant, count) in entries {
        let (dispatch, word) =
            (&mut dispatches[seat.dispatch], |array| (piece.offsets[array] / 4) as u32);
        let entry = PieceEntry {
            tensor: piece.tensor as u32,
            start: piece.start as u32,
            len: piece.len as u32,
            first_chunk: dispatch.chunks,
            first_partial: if variant.config.statistics { next_sum } else { partials },
            weights: word(Array::Weights),
            grads: word(variant.roles()[1].0),
            state_0: word(Array::State(0)),
            state_1: word(Array::State(1)),
            state_2: word(Array::State(2)),
            scales: word(Array::Scales),
            master: word(Array::Master),
            average: word(Array::Average),
            mask: (piece.mask_offset / 4) as u32,
            column_rates: rates_at[piece.tensor],
            slots: seat.slots[0] | seat.slots[1] << 16,
        };
        words[at..][..words_in::<PieceEntry>()].copy_from_slice(bytemuck::cast_slice(&[entry]));
        words[(dispatch.table + dispatch.chunks) as usize..][..count].fill(at as u32 / 4);
        dispatch.chunks += count as u32;
        at += words_in::<PieceEntry>();
        for word in extras(run, plan, piece, variant) {
            words[at] = word;
            at += 1;
        }
        if variant.pass == Pass::Measure {
            partials += count as u32;
        } else if variant.config.statistics {
            let TensorEntry { first_sum, sums, first_survey, surveys, .. } =
                &mut tensors[piece.tensor];
            let (first, len) = if variant.pass == Pass::Survey {
                (first_survey, surveys)
            } else {
                (first_sum, sums)
            };
            (*first, *len) = (next_sum - *len, *len + count as u32);
            next_sum += count as u32;
        }
    }
    words[..words_in::<TensorEntry>() * tensors.len()]
        .copy_from_slice(bytemuck::cast_slice(&tensors));
    Ok(Table { words, partials, dispatches })
}
