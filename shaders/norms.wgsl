// Steps whose length depends on norms over the whole tensor. Twin: src/rules/norms.rs.

// A larger value counts as this in a norm, so that the sum over any tensor fits an f32.
const NORMABLE = 1e14;

// Without guards, the caller watches the sum of squares instead.
fn normable(x: vec4f) -> vec4f {
    return select(x, min(abs(x), vec4(NORMABLE)), guarded);
}

fn step_along(rate: f32, decay: f32, column: vec4f, direction: vec4f, weight: vec4f) -> vec4f {
    return fma(weight, column * -decay, weight) - within(column * rate * direction, HUGE);
}
