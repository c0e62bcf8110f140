// The numbers of a step that hold for all tensors. src/gpu/table.rs writes them.

struct Settings {
    schedule: Schedule,
    partials: u32,
    tensors: u32,
    // The first group's, for the report.
    lr: f32,
    // Zero when off, as is growth_interval.
    max_grad_norm: f32,
    grad_limit: f32,
    grad_scale: f32,
    lr_scale: f32,
    average_share: f32,
    growth_factor: f32,
    backoff_factor: f32,
    growth_interval: u32,
    seed: u32,
}

@group(0) @binding(1) var<uniform> settings: Settings;
