// Turns what `decide` left into each tensor's `Step`, with one thread a tensor.

struct Group {
    lr: f32,
    sign: f32,
    log_betas: vec2f,
    options: array<vec4f, 2>,
}

struct Member {
    group: u32,
    has_grads: u32,
    name_hash: u32,
}

// The start of the plan.
@group(0) @binding(3) var<storage, read> members: array<Member>;
@group(0) @binding(4) var<storage, read> groups: array<Group>;

// 1 - e^x for x <= 0. Near zero the plain form cancels, so the series takes over.
fn one_minus_exp(exponent: vec2f) -> vec2f {
    let x = max(exponent, vec2(-80.0));
    let tail = 1.0 / 5040 + x * (1.0 / 40320 + x * (1.0 / 362880 + x * (1.0 / 3628800 + x * (1.0 / 39916800))));
    let sum = 1.0 + x * (1.0 / 2 + x * (1.0 / 6 + x * (1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x * tail)))));
    return select(1.0 - exp(x), -x * sum, x > vec2(-1.0));
}

@compute @workgroup_size(THREADS)
fn prepare(@builtin(global_invocation_id) id: vec3u) {
    // Read before the threads part, so that one load serves them all.
    let applied = u32(control.status.outcome != SKIPPED);
    let applied_steps = control.status.applied_steps;
    let lr_factor = control.status.lr_factor;
    let grad_scale = control.status.grad_scale;
    let tensor = id.x;
    if tensor >= settings.tensors {
        return;
    }
    let member = members[tensor];
    let group = groups[member.group];
    let applies = applied & member.has_grads;
    let count = saturating_add(control.steps[tensor].count, applies);
    control.steps[tensor] = Step(
        count,
        applies,
        noise_key(settings.seed, member.name_hash, count),
        noise_key(~settings.seed, member.name_hash, applied_steps),
        group.lr * lr_factor,
        group.sign * grad_scale,
        one_minus_exp(f32(max(count, 1u)) * group.log_betas),
        group.options,
    );
}
