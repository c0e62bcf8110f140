// State in f32 or bf16. Each element stands alone, so a thread never waits for its neighbours.
// state/blocks.wgsl explains the functions that have nothing to do here.

const GUARDED_SWEEPS = 1u;

fn widen_state(chunk: Chunk, quad: Quad, stored: Words) -> State {
    return State(
        bitcast<vec4f>(widen_state_0(stored.state.slot_0)),
        bitcast<vec4f>(widen_state_1(stored.state.slot_1)),
        bitcast<vec4f>(widen_state_2(stored.state.slot_2)),
    );
}

fn narrow_state(stored: Words, x: Lanes, noise: vec4u, moves: vec4<bool>) -> StateWords {
    return StateWords(
        merge_state_0(stored.state.slot_0, narrow_state_0(x.state.slot_0, upper_noise(noise), true), moves),
        merge_state_1(stored.state.slot_1, narrow_state_1(x.state.slot_1, upper_noise(noise), true), moves),
        merge_state_2(stored.state.slot_2, narrow_state_2(x.state.slot_2, upper_noise(noise), true), moves),
    );
}

fn store_state(chunk: Chunk, quad: Quad, outcome: Outcome, present: bool) -> bool {
    let stores = present && !outcome.needs_guards;
    if stores {
        store_state_0(chunk, quad, outcome.words.state.slot_0);
        store_state_1(chunk, quad, outcome.words.state.slot_1);
        store_state_2(chunk, quad, outcome.words.state.slot_2);
    }
    return stores;
}

fn open_state(chunk: Chunk, thread: u32, whole: u32) -> u32 {
    return whole;
}

fn announce(chunk: Chunk, quad: Quad, outcome: Outcome) {}
fn wait_for_neighbours() {}
fn close_state(chunk: Chunk, thread: u32) {}
