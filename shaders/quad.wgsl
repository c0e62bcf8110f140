// One quad's step: load, widen, apply the rule, round once, store. Twin: src/cpu/cursor.rs.

struct StateWords {
    slot_0: vec4u,
    slot_1: vec4u,
    slot_2: vec4u,
}

// A quad's words in each array, as they were loaded or as they will be stored.
struct Words {
    grads: vec4u,
    weights: vec4u,
    master: vec4u,
    average: vec4u,
    state: StateWords,
}

struct Outcome {
    words: Words,
    noise: vec4u,
    non_finite: u32,
    needs_guards: bool,
    // For statistics, or for a survey.
    squares: vec3f,
}

// This only loads, so that the loads of several quads can be in flight together.
fn load_quad(chunk: Chunk, quad: Quad) -> Words {
    return Words(
        load_grads(chunk, quad),
        load_weights(chunk, quad),
        load_master(chunk, quad),
        load_average(chunk, quad),
        StateWords(load_state_0(chunk, quad), load_state_1(chunk, quad), load_state_2(chunk, quad)),
    );
}

// With guards, lanes that are not `usable` become zero.
fn scale_grads(numbers: Numbers, bits: vec4u, usable: vec4<bool>) -> vec4f {
    var grad = bitcast<vec4f>(bits);
    if guarded {
        grad = shift_down(bitcast<vec4f>(select(vec4(0u), bits, usable)), numbers.grad_shift);
    }
    return within(grad * numbers.step.grad_scale, HUGE);
}

fn clip_values(numbers: Numbers, grad: vec4f) -> vec4f {
    if CLIPS_VALUES {
        return clamp(grad, vec4(-numbers.grad_limit), vec4(numbers.grad_limit));
    }
    return grad;
}

// Without guards, all four lanes must be visible. With them, lanes that must not change get their
// own bits back.
fn step_quad(chunk: Chunk, quad: Quad, numbers: Numbers, stored: Words) -> Outcome {
    unguarded_size = 0.0;
    let step = numbers.step;
    let old = Lanes(bitcast<vec4f>(full_weights(stored.weights, stored.master)), widen_state(chunk, quad, stored));
    let grad_bits = widen_grads(stored.grads);
    var moves = vec4(true);
    var non_finite = 0u;
    if guarded {
        let visible = visible_lanes(chunk, quad);
        non_finite = count_lanes(visible & !is_finite(grad_bits));
        moves = visible & is_finite(grad_bits) & is_finite(widen_weights(stored.weights));
    }
    let scaled_grad = scale_grads(numbers, grad_bits, moves);
    let grad_squares = dot(scaled_grad, scaled_grad);
    let grad = clip_values(numbers, scaled_grad);

    var scalars = select(step.scalars, vec4(1.0, 1.0, step.scalars.zw), SURVEYS);
    scalars[SHARE] = select(scalars[SHARE], 0.0, is_pooled());
    var x = apply_any_rule(step.options, scalars, column_rates(chunk, quad), grad, old);
    x.weight = within(x.weight, HUGE);
    if MAX_WEIGHT < HUGE && !SURVEYS {
        x.weight = clamp(x.weight, vec4(-MAX_WEIGHT), vec4(MAX_WEIGHT));
    }
    x.state = State(select(old.state.slot_0, x.state.slot_0, moves), select(old.state.slot_1, x.state.slot_1, moves), x.state.slot_2);
    let weight = select(bitcast<vec4u>(old.weight), bitcast<vec4u>(x.weight), moves);

    let noise = quad_noise(step.noise_key, first_element(chunk, quad));
    var words = stored;
    words.state = narrow_state(stored, x, noise, moves);
    words.weights = merge_weights(stored.weights, narrow_weights(x.weight, upper_noise(noise), STOCHASTIC), moves);
    words.master = select(stored.master, weight, moves);
    words.average = moved_average(chunk, quad, numbers, stored.average, weight);
    let moved = select(vec4(0.0), x.weight, moves);
    let change = select(vec4(0.0), x.weight - old.weight, moves);
    var squares = vec3(grad_squares, dot(moved, moved), dot(change, change));
    if SURVEYS {
        let weights = normable(select(vec4(0.0), old.weight, moves));
        let direction = normable(moved);
        squares = vec3(dot(weights, weights), dot(direction, direction), 0.0);
        unguarded_size += (squares.x + squares.y) * (SQUARABLE / (NORMABLE * NORMABLE));
    }
    return Outcome(words, noise, non_finite, !guarded && !is_below(unguarded_size, SQUARABLE), squares);
}

// Stores nothing and returns false if the quad is not `present`, or must be done again with guards.
fn store_quad(chunk: Chunk, quad: Quad, outcome: Outcome, present: bool) -> bool {
    let stored = store_state(chunk, quad, outcome, present);
    if stored {
        store_weights(chunk, quad, outcome.words.weights);
        store_master(chunk, quad, outcome.words.master);
        store_average(chunk, quad, outcome.words.average);
        note_squares(outcome.squares);
        zero_grads(chunk, quad);
    }
    return stored;
}
