// Puts the average in the place of the weights, or the weights back. The stash that holds them
// meanwhile is bound where a step has the gradients.

@compute @workgroup_size(THREADS)
fn swap(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let index = workgroup_index(id, grid);
    if index >= dispatch.chunks {
        return;
    }
    let chunk = find_chunk(index);
    var rounds = rounds_inside(chunk, thread);
    while rounds != 0u {
        let quad = any_quad(chunk, thread, take_round(&rounds));
        let weights = load_weights(chunk, quad);
        if SWAPS_IN {
            let average = load_average(chunk, quad);
            let rounded = narrow_weights(bitcast<vec4f>(average), vec4(0u), false);
            store_grads(chunk, quad, weights);
            // An element that has no average yet keeps its weight.
            store_weights(chunk, quad, merge_weights(weights, rounded, lanes_inside(quad) & (average != vec4(0u))));
        } else {
            store_weights(chunk, quad, merge_weights(weights, load_grads(chunk, quad), lanes_inside(quad)));
        }
    }
}
