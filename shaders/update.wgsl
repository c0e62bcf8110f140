// The fused update. A thread takes its whole quads two at a time, without guards. The few that
// turn out to need guards, and those that are only partly visible, follow one by one.
//
// A survey is the same kernel with stores that do nothing. It only leaves its sums.

// `round` is zero if the thread has no whole quad to take.
fn load_round(chunk: Chunk, thread: u32, round: u32) -> Words {
    var stored = Words();
    if round != 0u {
        stored = load_quad(chunk, whole_quad(chunk, thread, round));
    }
    return stored;
}

fn step_round(chunk: Chunk, thread: u32, round: u32, numbers: Numbers, stored: Words) -> Outcome {
    let quad = whole_quad(chunk, thread, round);
    var outcome = Outcome();
    // Without a mask, few rounds lack a quad, and computing on their zeros costs less than a branch.
    if !MASKED || round != 0u {
        outcome = step_quad(chunk, quad, numbers, stored);
    }
    if round != 0u {
        announce(chunk, quad, outcome);
    }
    return outcome;
}

// Returns the round's bit if the quad is done.
fn store_round(chunk: Chunk, thread: u32, round: u32, outcome: Outcome) -> u32 {
    return select(0u, round, store_quad(chunk, whole_quad(chunk, thread, round), outcome, round != 0u));
}

// Goes through the `attended` rounds, and returns those that are done.
fn update_unguarded(chunk: Chunk, thread: u32, numbers: Numbers, attended: u32, whole: u32) -> u32 {
    guarded = false;
    var done = 0u;
    var rounds = attended;
    while rounds != 0u {
        let a = take_round(&rounds) & whole;
        let b = take_round(&rounds) & whole;
        let stored_a = load_round(chunk, thread, a);
        let stored_b = load_round(chunk, thread, b);
        let outcome_a = step_round(chunk, thread, a, numbers, stored_a);
        let outcome_b = step_round(chunk, thread, b, numbers, stored_b);
        wait_for_neighbours();
        done |= store_round(chunk, thread, a, outcome_a) | store_round(chunk, thread, b, outcome_b);
    }
    return done;
}

// Returns how many gradients were not finite.
fn update_guarded(chunk: Chunk, thread: u32, numbers: Numbers, left: u32) -> u32 {
    guarded = true;
    var non_finite = 0u;
    for (var sweep = 1u; sweep <= GUARDED_SWEEPS; sweep++) {
        var rounds = left;
        while rounds != 0u {
            let quad = any_quad(chunk, thread, take_round(&rounds));
            let outcome = step_quad(chunk, quad, numbers, load_quad(chunk, quad));
            if sweep < GUARDED_SWEEPS {
                announce(chunk, quad, outcome);
            } else {
                store_quad(chunk, quad, outcome, true);
                non_finite += outcome.non_finite;
            }
        }
        if sweep < GUARDED_SWEEPS {
            wait_for_neighbours();
        }
    }
    return non_finite;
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
    let numbers = read_numbers(chunk);
    open_pool(chunk);
    let rounds = find_rounds(chunk, thread);
    let live = select(rounds.visible, 0u, numbers.skipped);
    let whole = select(0u, rounds.whole & live, numbers.grad_shift == 0u);

    let attended = open_state(chunk, thread, whole);
    let done = update_unguarded(chunk, thread, numbers, attended, whole);
    let non_finite = update_guarded(chunk, thread, numbers, live & ~done);
    report_squares(chunk, thread);
    if SURVEYS {
        return;
    }
    close_state(chunk, thread);
    keep_up(chunk, thread, numbers, rounds_inside(chunk, thread) & ~live);

    if non_finite != 0u {
        if atomicAdd(&control.status.non_finite, non_finite) > MAX_COUNT - non_finite {
            atomicStore(&control.status.non_finite, MAX_COUNT);
        }
    }
}
