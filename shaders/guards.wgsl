// What keeps a rule's results finite. Twin: src/math/guards.rs.
//
// Guards would triple the instructions of a step, and ordinary values never need them. So a kernel
// first computes without. Each guard then only adds up the sizes that pass through it, and if the
// sum shows that one might have acted, the kernel computes those elements again with guards.

// Kernels set this to a constant, so compilers keep only one side of each branch on it.
var<private> guarded = true;
// Guards were needed unless this stays below SQUARABLE.
var<private> unguarded_size = 0.0;

// `limit` is at least SQUARABLE.
fn within(x: vec4f, limit: f32) -> vec4f {
    if guarded {
        return clamp(x, vec4(-limit), vec4(limit));
    }
    unguarded_size = unguarded_size + abs(x.x) + abs(x.y) + abs(x.z) + abs(x.w);
    return x;
}

// Zero where the divisor is zero, and never more than HUGE.
fn ratio(x: vec4f, divisor: vec4f) -> vec4f {
    let usable = vec4(!guarded) | (divisor > vec4(0.0));
    return within(select(vec4(0.0), x / select(vec4(1.0), divisor, usable), usable), HUGE);
}
