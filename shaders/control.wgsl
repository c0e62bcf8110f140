// What the device remembers and decides. Twin: src/gpu/control.rs.

struct Status {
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
    max_grad_norm: f32,
    statistics: u32,
    // Gradients are divided by 2^grad_shift and then multiplied by grad_scale. The shift is zero
    // unless the factor that clips a huge norm would underflow.
    grad_shift: u32,
    grad_scale: f32,
    grad_limit: f32,
    average_share: f32,
    // A field, because the GLSL that naga writes drops size attributes.
    padding: u32,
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
    // The rule's running scalars. Like the count, they last from step to step.
    running: vec2f,
    grad_scale: f32,
    padding: u32,
    // The fields of the rule's `Options` and of its `Scalars`, in order.
    options: array<vec4f, 2>,
    scalars: vec4f,
    // With statistics: the norms of the gradients, the weights and the update.
    norms: vec4f,
}

struct Control {
    status: Status,
    steps: array<Step>,
}

@group(0) @binding(0) var<storage, read_write> control: Control;
