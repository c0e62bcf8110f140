//! Finds small tensors that a step can take as one.
//!
//! Starting a job, and the ragged vector at its end, cost as much as a few hundred elements. So
//! where neighbours lie end to end in memory and nothing tells their elements apart, they share a job.

use std::ops::Range;

use super::job::JOB;
use super::store::{CpuHome, Store, lie_end_to_end};
use crate::model::group::Group;
use crate::model::tensor::{Storage, Tensor};
use crate::optimizer::run::{Record, Run};
use crate::step::config::{Config, Formats};

/// Whether an element's step depends on nothing but its values and its tensor's counters. Rounding
/// noise, which the average has too, follows the tensor's name.
fn is_plain(run: &Run<CpuHome>, group: &Group) -> bool {
    let Config { formats, average, statistics, pools, .. } =
        Config::new(group, &run.description.options);
    formats == Formats::default()
        && !average
        && !statistics
        && !pools
        && !group.rule.needs_whole_tensors()
}

fn can_share(
    tensor: &Tensor,
    Record { settings, home, has_state, awaits_mask, .. }: &Record<CpuHome>,
) -> bool {
    tensor.storage == Storage::Owned
        && *has_state
        && !settings.frozen
        && settings.column_rates.is_none()
        && home.mask.is_none()
        && !awaits_mask
}

/// Cuts the positions of all tensors into ranges that can share a job, and gives their elements.
pub(super) fn neighbours<'a>(
    run: &'a Run<CpuHome>,
    store: &'a Store,
) -> impl Iterator<Item = (Range<usize>, usize)> {
    let groups = run.description.groups.iter();
    let plain: Vec<_> =
        groups.map(|group| group.is_some_and(|group| is_plain(run, &group))).collect();
    let mut tensors = run.tensors().peekable();
    std::iter::from_fn(move || {
        let (start, first, leader) = tensors.next()?;
        let (mut end, mut last_len) = (start + 1, first.elements() as usize);
        let mut len = last_len;
        if plain[first.group.0]
            && len > 0
            && can_share(first, leader)
            && store.has_no_gaps(&leader.home)
        {
            while let Some((_, tensor, record)) = tensors.peek() {
                let next_len = tensor.elements() as usize;
                let joins = tensor.group == first.group
                    && can_share(tensor, record)
                    && record.settings.lr_scale == leader.settings.lr_scale
                    && record.home.goes_with(&leader.home)
                    && len + next_len <= JOB
                    && lie_end_to_end(4 * last_len as u64, 4 * next_len as u64);
                if !joins {
                    break;
                }
                tensors.next();
                (end, len, last_len) = (end + 1, len + next_len, next_len);
            }
        }
        Some((start..end, len))
    })
}
