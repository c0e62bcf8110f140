// Turns what `decide` left into each tensor's `Step`, with one thread a tensor. It runs once for
// each rule in use, and passes over the tensors of the others.

@compute @workgroup_size(THREADS)
fn prepare(@builtin(global_invocation_id) id: vec3u) {
    // Read before the threads part, so that one load serves them all.
    let applied = u32(control.status.outcome != SKIPPED);
    let applied_steps = control.status.applied_steps;
    let lr_factor = control.status.lr_factor;
    let grad_scale = control.status.grad_scale;
    if id.x >= settings.tensors {
        return;
    }
    let tensor = tensors[id.x];
    let group = groups[tensor.group];
    if group.rule != RULE {
        return;
    }
    let applies = applied & tensor.has_grads;
    let count = saturating_add(control.steps[id.x].count, applies);
    let old_running = control.steps[id.x].running;
    var running = old_running;
    let tick = Tick(f32(max(count, 1u)), group.lr * lr_factor * tensor.lr_scale);
    let scalars = prepare_any_rule(group.options, tick, &running);
    control.steps[id.x] = Step(
        count,
        applies,
        noise_key(settings.seed, tensor.name_hash, count),
        noise_key(~settings.seed, tensor.name_hash, applied_steps),
        select(old_running, running, applies != 0u),
        group.sign * grad_scale,
        0u,
        group.options,
        scalars,
        vec4(0.0),
    );
}
