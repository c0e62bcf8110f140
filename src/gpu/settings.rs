//! The numbers of a step, as the kernels read them. Twin: `shaders/settings.wgsl`.

use bytemuck::{Pod, Zeroable};

use super::range::ALIGNMENT;
use crate::math::noise::name_hash;
use crate::model::description::Description;
use crate::model::group::Group;
use crate::model::segments::ScheduleTable;
use crate::rules::declaration::MAX_OPTIONS;

/// The numbers that hold for all tensors.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Settings {
    pub schedule: ScheduleTable,
    pub partials: u32,
    pub tensors: u32,
    pub lr: f32,
    pub max_grad_norm: f32,
    pub grad_limit: f32,
    pub grad_scale: f32,
    pub lr_scale: f32,
    pub average_share: f32,
    pub growth_factor: f32,
    pub backoff_factor: f32,
    pub growth_interval: u32,
    pub seed: u32,
    pub statistics: u32,
    pub padding: [u32; 3],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct GroupEntry {
    pub lr: f32,
    pub sign: f32,
    pub rule: u32,
    pub padding: u32,
    pub options: [f32; MAX_OPTIONS],
}

/// Where the groups start. They have a binding of their own.
pub(super) const GROUPS_OFFSET: u64 = (size_of::<Settings>() as u64).next_multiple_of(ALIGNMENT);

/// The [`Settings`], then an entry for each group. `partials` counts the sums that measuring leaves.
pub(super) fn settings_table(description: &Description, partials: u32) -> Vec<u32> {
    let options = &description.options;
    let dynamic = options.dynamic_scale().unwrap_or_default();
    let settings = Settings {
        schedule: options.schedule.table(),
        partials,
        tensors: description.tensors.len() as u32,
        lr: description.first_group().rule.lr() as f32,
        max_grad_norm: options.max_grad_norm.unwrap_or(0.0) as f32,
        grad_limit: options.grad_limit() as f32,
        grad_scale: options.grad_scale as f32,
        lr_scale: options.lr_scale as f32,
        average_share: options.average_share() as f32,
        growth_factor: dynamic.growth_factor as f32,
        backoff_factor: dynamic.backoff_factor as f32,
        growth_interval: dynamic.growth_interval,
        seed: options.seed,
        statistics: options.statistics.into(),
        padding: [0; 3],
    };
    let entry = |group: Group| {
        let spec = group.rule.spec();
        GroupEntry {
            lr: spec.lr as f32,
            sign: if spec.maximize { -1.0 } else { 1.0 },
            rule: name_hash(group.rule.declaration().name),
            padding: 0,
            options: spec.options.map(|option| option as f32),
        }
    };
    let groups: Vec<_> =
        description.groups.iter().map(|group| group.map_or(GroupEntry::zeroed(), entry)).collect();
    let mut words = bytemuck::pod_collect_to_vec(&[settings]);
    words.resize(GROUPS_OFFSET as usize / 4, 0);
    words.extend_from_slice(bytemuck::cast_slice(&groups));
    words
}
