// Writes the matrix that the iteration starts from to scratch memory. It changes nothing else: the
// update that follows the iteration stores the new momentum.

@compute @workgroup_size(THREADS)
fn start(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let index = workgroup_index(id, grid);
    if index >= dispatch.chunks {
        return;
    }
    let chunk = find_chunk(index);
    let numbers = read_numbers(chunk);
    var rounds = rounds_inside(chunk, thread);
    while rounds != 0u {
        let quad = any_quad(chunk, thread, take_round(&rounds));
        let bits = widen_grads(load_grads(chunk, quad));
        let usable = is_finite(bits) & vec4(!numbers.skipped);
        let grad = clip_values(numbers, scale_grads(numbers, bits, usable));
        let momentum = bitcast<vec4f>(widen_state_0(load_state_0(chunk, quad)));
        let values = select(vec4(0.0), start_rule(named_options(numbers.step.options), grad, momentum), usable);
        let at = scratch_places(chunk, quad);
        // Lanes past the end of the piece have the place of its last element, which is stored last.
        scratch[at.w] = values.w;
        scratch[at.z] = values.z;
        scratch[at.y] = values.y;
        scratch[at.x] = values.x;
    }
}
