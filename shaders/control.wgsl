// What the device remembers and decides. Twin: src/control.rs.

struct Status {
    // First, so that a backward pass can bind the buffer as one f32.
    loss_scale: f32,
    good_steps: u32,
    applied_steps: u32,
    skipped_steps: u32,
    non_finite: atomic<u32>,
    earlier_non_finite: u32,
    invalid_rows: atomic<u32>,
    outcome: u32,
    // The gradient norm may not fit an f32, so its power of two is kept apart.
    norm_fraction: f32,
    norm_exponent: i32,
    lr_factor: f32,
    lr: f32,
    schedule_steps: u32,
    // Gradients are divided by 2^grad_shift and then multiplied by grad_scale. The shift is zero
    // unless the factor that clips a huge norm would underflow.
    grad_shift: u32,
    grad_scale: f32,
    grad_limit: f32,
    average_share: f32,
}

const UNCHECKED = 0u;
const CHECKED = 1u;
const SKIPPED = 2u;

// One tensor's part in the current step.
struct Step {
    count: u32,
    applies: u32,
    noise_key: u32,
    // The average moves in steps that the tensor sits out too, so its noise has a key of its own.
    average_key: u32,
    lr: f32,
    grad_scale: f32,
    // 1 - beta^count for the rule's two betas.
    correction: vec2f,
    // The fields of the rule's `Options`, in order.
    options: array<vec4f, 2>,
}

struct Control {
    status: Status,
    // A field, because the GLSL that naga writes drops size attributes.
    padding: array<u32, 3>,
    steps: array<Step>,
}

@group(0) @binding(0) var<storage, read_write> control: Control;
