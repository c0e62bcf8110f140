// The numbers of a step, which src/gpu/settings.rs writes, and the tensors at the start of the plan.

struct Settings {
    schedule: Schedule,
    partials: u32,
    tensors: u32,
    // The first group's, for the report.
    lr: f32,
    // Zero when off.
    max_grad_norm: f32,
    grad_limit: f32,
    grad_scale: f32,
    lr_scale: f32,
    average_share: f32,
    growth_factor: f32,
    backoff_factor: f32,
    growth_interval: u32,
    seed: u32,
    statistics: u32,
}

struct GroupEntry {
    lr: f32,
    sign: f32,
    // A hash of the name of its rule's maths.
    rule: u32,
    padding: u32,
    options: array<vec4f, 2>,
}

struct TensorEntry {
    group: u32,
    has_grads: u32,
    name_hash: u32,
    lr_scale: f32,
    // With statistics: where in the plan its chunks leave their sums, and how many there are.
    first_sum: u32,
    sums: u32,
    // The same for the sums of its survey.
    first_survey: u32,
    surveys: u32,
    // One over the root of its count of elements.
    inverse_root: f32,
}

@group(0) @binding(1) var<uniform> settings: Settings;
@group(0) @binding(3) var<storage, read> tensors: array<TensorEntry>;
@group(0) @binding(4) var<storage, read> groups: array<GroupEntry>;
