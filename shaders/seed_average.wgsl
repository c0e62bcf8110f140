// Starts the average of elements that `update` passes over: frozen tensors and hidden rows.

@compute @workgroup_size(THREADS)
fn seed_average(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let index = workgroup_index(id, grid);
    if index >= dispatch.chunks {
        return;
    }
    let chunk = find_chunk(index);
    if control.steps[chunk.tensor].average_age != 1u {
        return;
    }
    for (var rounds = rounds_inside(chunk, thread); rounds != 0u; rounds &= rounds - 1u) {
        let quad = next_quad(chunk, thread, rounds);
        let weight = full_weights(load_weights(chunk.weights, quad), load_master(chunk, quad));
        let stored = load_extra(chunk.average, quad);
        store_extra(chunk.average, quad, select(stored, next_average(stored, weight, 0.0), quad.inside));
    }
}
