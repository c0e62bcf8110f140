// Reads the gradients once and leaves each chunk's totals for `decide`.

@group(0) @binding(0) var<storage, read_write> partials: array<Totals>;

@compute @workgroup_size(THREADS)
fn measure(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let index = workgroup_index(id, grid);
    if index >= dispatch.chunks {
        return;
    }
    let chunk = find_chunk(index);
    var own = Totals();
    for (var rounds = rounds_visible(chunk, thread); rounds != 0u; rounds &= rounds - 1u) {
        let quad = next_quad(chunk, thread, rounds);
        let bits = select(vec4(0u), widen_grads(load_grads(chunk.grads, quad)), visited_lanes(chunk, quad));
        let finite = is_finite(bits);
        let grad = bitcast<vec4f>(select(vec4(0u), bits, finite));
        let large = any(abs(grad) > vec4(LARGE));
        let scaled = grad * select(1.0, SHRINK, large);
        let squares = dot(scaled, scaled);
        own.squares += select(squares, 0.0, large);
        own.shrunk_squares += select(0.0, squares, large);
        own.non_finite += count_lanes(!finite);
    }
    let totals = workgroup_totals(own, thread);
    if thread == 0u {
        partials[chunk.partial] = totals;
    }
}
