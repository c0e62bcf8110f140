// State in f32 or bf16, where each element stands alone.

const LOCKSTEP = false;

struct StoredState {
    first: vec4u,
    second: vec4u,
}

fn rounds_to_update(chunk: Chunk, thread: u32) -> u32 {
    return rounds_visible(chunk, thread);
}

fn lanes_to_update(chunk: Chunk, quad: Quad) -> vec4<bool> {
    return visited_lanes(chunk, quad);
}

fn load_state(chunk: Chunk, quad: Quad) -> StoredState {
    var stored = StoredState();
    if HAS_FIRST {
        stored.first = load_first(chunk.first, quad);
    }
    if HAS_SECOND {
        stored.second = load_second(chunk.second, quad);
    }
    return stored;
}

fn widen_state(stored: StoredState) -> Values {
    let first = bitcast<vec4f>(widen_moments(stored.first));
    return Values(vec4(0.0), first, bitcast<vec4f>(widen_moments(stored.second)), vec4(0.0));
}

fn store_state(chunk: Chunk, quad: Quad, thread: u32, rounds: u32, change: StateChange) {
    if HAS_FIRST {
        let lanes = narrow_moments(bitcast<vec4u>(change.values.first), upper_noise(change.noise), true);
        store_first(chunk.first, quad, select(change.stored.first, lanes, change.moves));
    }
    if HAS_SECOND {
        let lanes = narrow_moments(bitcast<vec4u>(change.values.second), upper_noise(change.noise), true);
        store_second(chunk.second, quad, select(change.stored.second, lanes, change.moves));
    }
}
