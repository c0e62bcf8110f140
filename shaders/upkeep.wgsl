// What a step does to every element, whether or not the rule updates it: it moves the average and
// zeroes the gradient.

// The numbers that a workgroup reads from `control`, once.
struct Numbers {
    step: Step,
    skipped: bool,
    grad_shift: u32,
    grad_limit: f32,
    average_share: f32,
}

fn read_numbers(chunk: Chunk) -> Numbers {
    return Numbers(
        control.steps[chunk.tensor],
        control.status.outcome == SKIPPED,
        control.status.grad_shift,
        control.status.grad_limit,
        control.status.average_share,
    );
}

// A weight that is not finite leaves its average as it was.
fn moved_average(chunk: Chunk, quad: Quad, numbers: Numbers, stored: vec4u, weight: vec4u) -> vec4u {
    if !AVERAGE {
        return stored;
    }
    let moves = vec4(!guarded) | (lanes_inside(quad) & is_finite(weight));
    let noise = quad_noise(numbers.step.average_key, first_element(chunk, quad));
    return select(stored, next_average(stored, bitcast<vec4f>(weight), numbers.average_share, noise), moves);
}

fn zero_grads(chunk: Chunk, quad: Quad) {
    if ZERO_GRADS {
        var words = vec4(0u);
        if quad.len < 4u {
            words = merge_grads(load_grads(chunk, quad), words, lanes_inside(quad));
        }
        store_grads(chunk, quad, words);
    }
}

// For the rounds in which the rule updates none of the thread's elements.
fn keep_up(chunk: Chunk, thread: u32, numbers: Numbers, idle_rounds: u32) {
    var rounds = select(0u, idle_rounds, AVERAGE || ZERO_GRADS);
    while rounds != 0u {
        let quad = any_quad(chunk, thread, take_round(&rounds));
        if AVERAGE && !numbers.skipped {
            let stored = load_average(chunk, quad);
            let weight = full_weights(load_weights(chunk, quad), load_master(chunk, quad));
            let average = moved_average(chunk, quad, numbers, stored, weight);
            // The average of a weight that rests soon stops changing, and then needs no store.
            if any(average != stored) {
                store_average(chunk, quad, average);
            }
        }
        zero_grads(chunk, quad);
    }
}
