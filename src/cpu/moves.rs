//! Moves tensors to new banks: in other formats, with other rows, or just closer together.

use rayon::prelude::*;

use super::store::{Bank, CpuHome, Store};
use crate::error::Result;
use crate::model::coded_state::{decode_state, encode_state};
use crate::model::description::Description;
use crate::model::layout::{Array, Lot, PerArray};
use crate::optimizer::run::Run;

/// Gives each lot a new bank in the layouts of `new`, and has `fill` fill each tensor's part of it.
/// Nothing changes unless all banks could be allocated.
fn move_lots(
    store: &mut Store,
    run: &mut Run<CpuHome>,
    new: &Description,
    lots: &[(Lot, Vec<usize>)],
    fill: impl Fn(&Store, &Run<CpuHome>, Lot, usize, &mut Bank),
) -> Result<()> {
    let banks = lots
        .iter()
        .map(|(lot, positions)| Bank::new(new, *lot, positions))
        .collect::<Result<Vec<_>>>()?;
    for ((lot, positions), mut bank) in lots.iter().zip(banks) {
        positions.iter().for_each(|&position| fill(store, run, *lot, position, &mut bank));
        store.adopt(&mut run.records, positions, bank);
    }
    Ok(())
}

/// As [`Engine::rehouse`](crate::optimizer::engine::Engine::rehouse).
pub(super) fn rehouse(
    store: &mut Store,
    run: &mut Run<CpuHome>,
    new: &Description,
    lots: &[(Lot, Vec<usize>)],
) -> Result<()> {
    move_lots(store, run, new, lots, |store, run, lot, position, bank| {
        let [from, to] = [&run.description, new].map(|of| of.layout(&of.tensors[position]));
        for array in lot.arrays().filter(|&array| from[array] == to[array]) {
            bank.array_mut(position, array).copy_from_slice(store.array(run, position, array));
        }
        let converts = |array| to[array].is_some() && from[array] != to[array];
        if lot != Lot::State || !lot.arrays().any(converts) {
            return;
        }
        let code = new.group_of(&new.tensors[position]).rule.declaration().signed_code();
        for piece in new.whole(position, Array::Weights).pieces() {
            let is_state = |array: Array| array.lot() == Lot::State && from[array].is_some();
            let old = PerArray::from_fn(|array| {
                if is_state(array) { store.span(run, &piece.of(array)) } else { &[] }
            });
            let values = decode_state(&from, code, &old, piece.len());
            let bytes = encode_state(&to, code, values.each_ref().map(|values| &**values));
            for array in lot.arrays().filter(|&array| converts(array)) {
                let start = to.bytes(array, piece.elements.start) as usize;
                bank.array_mut(position, array)[start..][..bytes[array].len()]
                    .copy_from_slice(&bytes[array]);
            }
        }
    })
}

/// Moves the tensors to banks in which row `i` is old row `origins[i]`, or fresh.
pub(super) fn gather_rows(
    store: &mut Store,
    run: &mut Run<CpuHome>,
    new: &Description,
    positions: &[usize],
    origins: &[u32],
) -> Result<()> {
    move_lots(store, run, new, &run.lots(positions), |store, run, lot, position, bank| {
        for array in lot.arrays() {
            let (source, target) =
                (store.array(run, position, array), bank.array_mut(position, array));
            if target.is_empty() {
                continue;
            }
            let row_bytes = target.len() / origins.len();
            let fresh = new
                .coding(position, array)
                .word(new.start(&new.tensors[position], array))
                .to_le_bytes();
            let rows = target.par_chunks_mut(row_bytes).zip(origins).with_min_len(1024);
            rows.for_each(|(row, &origin)| {
                match source.chunks_exact(row_bytes).nth(origin as usize) {
                    Some(old_row) => row.copy_from_slice(old_row),
                    None => row
                        .iter_mut()
                        .zip(fresh.iter().cycle())
                        .for_each(|(byte, fresh)| *byte = *fresh),
                }
            });
        }
    })
}
