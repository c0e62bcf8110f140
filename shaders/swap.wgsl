// Puts the average or the evaluation weights in the place of the weights, or the weights back. The
// stash that holds them meanwhile is bound where a step has the gradients.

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
            let stored = select(load_average(chunk, quad), load_iterate(chunk, quad), EVALUATES);
            var values = bitcast<vec4f>(stored);
            if EVALUATES {
                let weight = bitcast<vec4f>(full_weights(weights, load_master(chunk, quad)));
                values = evaluation_weight(weight, values, bitcast<f32>(plan[chunk.extras].x), MAX_WEIGHT);
            }
            let rounded = narrow_weights(values, vec4(0u), false);
            store_grads(chunk, quad, weights);
            // An element that has no average or iterate yet keeps its weight.
            store_weights(chunk, quad, merge_weights(weights, rounded, lanes_inside(quad) & (stored != vec4(0u))));
        } else {
            store_weights(chunk, quad, merge_weights(weights, load_grads(chunk, quad), lanes_inside(quad)));
        }
    }
}
