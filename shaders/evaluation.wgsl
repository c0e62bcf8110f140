// Weights to evaluate with that are not the ones that train. Twin: src/rules/evaluation.rs.

// A smaller iterate has not started, and stands for the weight.
const LEAST = 0x1p-120f;

fn iterate(stored: vec4f, weight: vec4f) -> vec4f {
    return select(stored, weight, abs(stored) < vec4(LEAST));
}

// What to store for an iterate that has started.
fn marked(value: vec4f) -> vec4f {
    return iterate(value, vec4(LEAST));
}

fn evaluation_weight(weight: vec4f, stored: vec4f, share: f32, limit: f32) -> vec4f {
    let gap = within(iterate(stored, weight) - weight, HUGE);
    return clamp(add_scaled(weight, gap, share), vec4(-limit), vec4(limit));
}
