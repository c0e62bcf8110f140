//! Decides each tensor's part in a step or a swap, and checks the ranges that it borrows.

use super::device::Gpu;
use super::muon::batches::check_fits;
use super::range::{Claim, check_overlap};
use super::store::GpuHome;
use super::variant::Variant;
use crate::error::Result;
use crate::model::description::Description;
use crate::model::layout::Array;
use crate::model::tensor::{Storage, Tensor};
use crate::optimizer::run::{Record, Run, Swap};
use crate::step::config::Config;

/// For each tensor, the kernel that takes it, if any.
pub(super) type Parts = Vec<Option<Variant>>;

/// `knows_grads` says whether the caller has ever bound gradients.
pub(super) fn parts_in_step(gpu: &Gpu, run: &Run<GpuHome>, knows_grads: bool) -> Result<Parts> {
    const REMEDY: &str = "call `bind_grads`, with `None` if it has none, or freeze it";
    if !knows_grads {
        run.check_needs_no_grads(REMEDY)?;
    }
    let Description { groups, options, .. } = &run.description;
    let configs: Vec<_> = groups
        .iter()
        .map(|group| group.map_or_else(Config::default, |group| Config::new(&group, options)))
        .collect();
    let part = |(_, tensor, record): (_, &Tensor, &Record<GpuHome>)| {
        let (Record { settings, home, .. }, config) = (record, configs[tensor.group.0]);
        if home.is_aside {
            return Ok(None);
        }
        if home.awaits_grads && !settings.frozen {
            return Err(tensor.invalid(format!(
                "no gradients were bound since it was added or resized; {REMEDY}"
            )));
        }
        let reaches_grads =
            tensor.storage == Storage::Owned || home.lent[Array::Grads.index()].is_some();
        if settings.frozen || !reaches_grads {
            let idle = Variant::idle(config, config.zero_grads && reaches_grads, gpu.shape);
            return Ok((idle.uses(Array::Weights) || idle.uses(Array::Grads)).then_some(idle));
        }
        record.check_unmasked(tensor)?;
        if config.iterates() {
            check_fits(gpu, tensor)?;
        }
        let config = Config { column_rates: settings.column_rates.is_some(), ..config };
        Ok(Some(Variant::update(config, home.mask.is_some(), tensor.row_len() as u32, gpu.shape)))
    };
    checked(run, run.tensors().map(part).collect::<Result<_>>()?)
}

pub(super) fn parts_in_swap(gpu: &Gpu, run: &Run<GpuHome>, swap: Swap) -> Result<Parts> {
    let part = |(_, tensor, record): (_, _, &Record<_>)| {
        let config = Config::new(run.description.group_of(tensor), &run.description.options);
        record.is_stashed.then(|| Variant::swap(swap, config, gpu.shape))
    };
    checked(run, run.tensors().map(part).collect())
}

fn checked(run: &Run<GpuHome>, parts: Parts) -> Result<Parts> {
    let mut claims = Vec::new();
    for ((_, tensor, Record { home, .. }), part) in run.tensors().zip(&parts) {
        if home.is_aside && part.is_none() {
            continue;
        }
        let uses = |array| part.as_ref().is_some_and(|variant| variant.uses(array));
        for (array, range) in Array::LENDABLE.into_iter().zip(&home.lent) {
            match range {
                // Even a frozen tensor's weights must not be written through another tensor.
                Some(range) if array == Array::Weights || uses(array) => {
                    claims.push(Claim { range, tensor, what: array.label(), written: true })
                }
                None if array.is_borrowed(tensor.storage)
                    && uses(array)
                    && tensor.elements() > 0 =>
                {
                    return Err(tensor.weights_missing());
                }
                _ => {}
            }
        }
        if let Some(range) =
            home.mask.as_ref().filter(|_| part.is_some_and(|variant| variant.masked))
        {
            if home.lent.iter().flatten().any(|lent| lent.buffer == range.buffer) {
                return Err(tensor.invalid("its mask needs a buffer other than those of its weights and gradients, because a dispatch cannot bind one buffer as both read-only and writable"));
            }
            claims.push(Claim { range, tensor, what: "mask", written: false });
        }
    }
    check_overlap(&claims).map(|()| parts)
}
