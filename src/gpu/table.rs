//! Writes a plan and the settings as the words that `shaders/chunk.wgsl`,
//! `shaders/settings.wgsl` and `shaders/prepare.wgsl` read.

use super::backend::ALIGNMENT;
use super::batch::{Dispatch, Seat};
use super::device::Gpu;
use super::plan::Plan;
use super::variant::Pass;
use crate::error::Result;
use crate::model::description::Description;
use crate::optimizer::engine::Setup;

/// Words in a piece's record, which the shader reads as four vectors.
const PIECE_WORDS: usize = 16;
/// The room for the shader's `Settings`. The groups follow, in a binding of their own.
pub(super) const SETTINGS_BYTES: u64 = 5 * ALIGNMENT;

pub(super) struct Table {
    pub words: Vec<u32>,
    /// How many chunks have gradients to measure.
    pub partials: u32,
    /// For each dispatch, the byte offset of its `Dispatch` and its number of chunks.
    pub dispatches: Vec<(u32, u32)>,
}

/// Each tensor's `Member`, the column rates, the pieces, each chunk's piece, and each `Dispatch`.
/// A piece has a record for each pass in which its site has one of `seats`.
pub(super) fn plan_table(
    gpu: &Gpu,
    setup: &Setup,
    name_hashes: &[u32],
    plan: &Plan,
    planned: &[Dispatch],
    seats: &[Vec<Option<Seat>>],
) -> Result<Table> {
    let tensors = &setup.description.tensors;
    let records = seats.iter().flat_map(|seats| {
        plan.pieces.iter().filter_map(|piece| {
            let seat = seats[piece.site]?;
            let chunks = piece.len.div_ceil(planned[seat.dispatch].variant.shape.chunk_elements());
            Some((piece, seat, chunks as usize))
        })
    });
    let (mut chunks, mut record_count) = (vec![0; planned.len()], 0);
    for (_, seat, count) in records.clone() {
        chunks[seat.dispatch] += count;
        record_count += 1;
    }
    let rates: usize = setup.column_rates.iter().flatten().map(Vec::len).sum();
    let first_piece = (3 * tensors.len() + rates).next_multiple_of(4);
    let first_chunk = first_piece + PIECE_WORDS * record_count;
    let stride = (gpu.limits.min_uniform_buffer_offset_alignment as usize / 4).max(4);
    let first_dispatch = (first_chunk + chunks.iter().sum::<usize>()).next_multiple_of(stride);
    // One `Dispatch` to spare gives an empty plan something to bind.
    let len = first_dispatch + stride * (chunks.len() + 1);
    gpu.check_fits("the table of tensors", 4 * len as u64)?;

    let mut words = Vec::with_capacity(len);
    for ((tensor, &has_grads), &hash) in tensors.iter().zip(&plan.has_grads).zip(name_hashes) {
        words.extend([tensor.group.0 as u32, has_grads.into(), hash]);
    }
    let mut rates_at = Vec::with_capacity(tensors.len());
    for rates in &setup.column_rates {
        rates_at.push(words.len() as u32);
        words.extend(rates.iter().flatten().map(|rate| rate.to_bits()));
    }
    words.resize(len, 0);

    let (mut dispatches, mut lists, mut list) = (Vec::new(), Vec::new(), first_chunk);
    for (at, &count) in (first_dispatch..).step_by(stride).zip(&chunks) {
        words[at..at + 2].copy_from_slice(&[list as u32, count as u32]);
        dispatches.push((4 * at as u32, count as u32));
        lists.push(list..list);
        list += count;
    }
    // Partial sums go in the order of tensors, so the norm does not depend on their buffers.
    let mut partials = 0;
    for (at, (piece, seat, count)) in (first_piece..).step_by(PIECE_WORDS).zip(records) {
        let list = &mut lists[seat.dispatch];
        let record = &mut words[at..at + PIECE_WORDS];
        record[..5].copy_from_slice(&[
            piece.tensor as u32,
            piece.start as u32,
            piece.len as u32,
            list.len() as u32,
            partials,
        ]);
        record[5..13].copy_from_slice(&piece.offsets.0.map(|offset| (offset / 4) as u32));
        record[13..15].copy_from_slice(&[(piece.mask_offset / 4) as u32, rates_at[piece.tensor]]);
        record[15] = seat.slots[0] | seat.slots[1] << 16;
        words[list.end..][..count].fill(at as u32 / 4);
        list.end += count;
        partials += count as u32 * u32::from(planned[seat.dispatch].variant.pass == Pass::Measure);
    }
    Ok(Table { words, partials, dispatches })
}

/// The `Settings`, then a `Group` for each group.
pub(super) fn settings_table(description: &Description, partials: u32) -> Vec<u32> {
    let float = |value: f64| (value as f32).to_bits();
    let options = &description.options;
    let dynamic = options.dynamic_scale();
    let mut words = bytemuck::cast_slice(&[options.schedule.table()]).to_vec();
    words.extend([
        partials,
        description.tensors.len() as u32,
        float(description.groups[0].rule.lr()),
        float(options.max_grad_norm.unwrap_or(0.0)),
        float(options.grad_limit()),
        float(options.grad_scale),
        float(options.lr_scale),
        float(options.average_share()),
        float(dynamic.map_or(1.0, |dynamic| dynamic.growth_factor)),
        float(dynamic.map_or(1.0, |dynamic| dynamic.backoff_factor)),
        dynamic.map_or(0, |dynamic| dynamic.growth_interval),
        options.seed,
    ]);
    words.resize(SETTINGS_BYTES as usize / 4, 0);
    for spec in description.groups.iter().map(|group| group.rule.spec()) {
        words.extend([spec.lr, if spec.maximize { -1.0 } else { 1.0 }].map(float));
        // The floor keeps the logarithm of zero finite.
        words.extend(spec.betas.map(|beta| float(beta.ln().max(-80.0))));
        words.extend(spec.options.map(float));
    }
    words
}
