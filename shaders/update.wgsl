// The fused step: load, widen, apply the rule, round once, store. Twin: src/cpu/pass.rs.
//
// Lanes that must not change get their own bits back, so the path has no per-element branch.

fn column_rates(chunk: Chunk, quad: Quad) -> vec4f {
    if !COLUMN_RATES {
        return vec4(1.0);
    }
    let at = chunk.column_rates + quad.elements % ROW_LEN;
    return bitcast<vec4f>(vec4(plan[at.x], plan[at.y], plan[at.z], plan[at.w]));
}

@compute @workgroup_size(THREADS)
fn update(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let index = workgroup_index(id, grid);
    if index >= dispatch.chunks {
        return;
    }
    let chunk = find_chunk(index);
    let step = control.steps[chunk.tensor];
    let prescale = control.status.grad_prescale;
    let grad_limit = control.status.grad_limit;
    let average_share = control.status.average_share;
    var non_finite = 0u;

    for (var rounds = rounds_to_update(chunk, thread); rounds != 0u; rounds &= rounds - 1u) {
        let quad = next_quad(chunk, thread, rounds);
        let visible = lanes_to_update(chunk, quad);
        let live = visible & vec4(step.applies != 0u);
        let noise = element_noise(step.noise_key, quad.elements);
        var state = StoredState();
        var x = Values();
        var moves = vec4(false);

        if !LOCKSTEP || any(visible) {
            let stored_grads = load_grads(chunk.grads, quad);
            let stored_weights = load_weights(chunk.weights, quad);
            let stored_master = load_master(chunk, quad);
            state = load_state(chunk, quad);
            var old = widen_state(state);
            old.weight = full_weights(stored_weights, stored_master);
            var stored_third = vec4(0u);
            var stored_average = vec4(0u);
            if HAS_THIRD {
                stored_third = load_extra(chunk.third, quad);
                old.third = bitcast<vec4f>(stored_third);
            }
            if AVERAGE {
                stored_average = load_extra(chunk.average, quad);
            }

            let grad_bits = widen_grads(stored_grads);
            non_finite += count_lanes(live & !is_finite(grad_bits));
            moves = live & is_finite(grad_bits) & is_finite(widen_weights(stored_weights));
            let raw_grad = bitcast<vec4f>(select(vec4(0u), grad_bits, moves));
            let grad = within(raw_grad * prescale * step.grad_scale, grad_limit);
            x = apply_rule(step, step.lr * column_rates(chunk, quad), grad, old);
            x.weight = select(old.weight, within(x.weight, HUGE), moves);
            x.first = select(old.first, x.first, moves);
            x.second = select(old.second, x.second, moves);

            let weight_bits = bitcast<vec4u>(x.weight);
            let rounded = narrow_weights(weight_bits, upper_noise(noise), STOCHASTIC);
            store_weights(chunk.weights, quad, select(stored_weights, rounded, moves));
            if MASTER {
                store_extra(chunk.master, quad, select(stored_master, weight_bits, moves));
            }
            if HAS_THIRD {
                store_extra(chunk.third, quad, select(stored_third, bitcast<vec4u>(x.third), moves));
            }
            if AVERAGE {
                let average = next_average(stored_average, x.weight, average_share);
                store_extra(chunk.average, quad, select(stored_average, average, live));
            }
            if ZERO_GRADS {
                store_grads(chunk.grads, quad, select(stored_grads, vec4(0u), visible));
            }
        }
        store_state(chunk, quad, thread, rounds, StateChange(state, x, noise, live, moves));
    }

    if non_finite != 0u {
        if atomicAdd(&control.status.non_finite, non_finite) > MAX_COUNT - non_finite {
            atomicStore(&control.status.non_finite, MAX_COUNT);
        }
    }
}

struct StateChange {
    stored: StoredState,
    values: Values,
    noise: vec4u,
    live: vec4<bool>,
    moves: vec4<bool>,
}
