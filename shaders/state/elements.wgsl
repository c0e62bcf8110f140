// State in f32 or bf16. Each element stands alone, so a thread never waits for its neighbours.
// state/blocks.wgsl explains the functions that have nothing to do here.

const GUARDED_SWEEPS = 1u;

fn widen_state(chunk: Chunk, quad: Quad, stored: Words) -> Values {
    var x = Values();
    x.first = bitcast<vec4f>(widen_moments(stored.first));
    x.second = bitcast<vec4f>(widen_moments(stored.second));
    return x;
}

fn narrow_state(stored: Words, x: Values, noise: vec4u, moves: vec4<bool>) -> Words {
    if NARROW_MOMENTS {
        watch(x.first);
        watch(x.second);
    }
    var words = Words();
    words.first = merge_moments(stored.first, narrow_moments(x.first, upper_noise(noise), true), moves);
    words.second = merge_moments(stored.second, narrow_moments(x.second, upper_noise(noise), true), moves);
    return words;
}

fn store_state(chunk: Chunk, quad: Quad, outcome: Outcome, present: bool) -> bool {
    let stores = present && !outcome.needs_guards;
    if stores {
        store_first(chunk, quad, outcome.words.first);
        store_second(chunk, quad, outcome.words.second);
    }
    return stores;
}

fn rounds_to_attend(chunk: Chunk, whole: u32) -> u32 {
    return whole;
}

fn open_state(chunk: Chunk, thread: u32) {}
fn announce(chunk: Chunk, quad: Quad, outcome: Outcome) {}
fn wait_for_neighbours() {}
fn close_state(chunk: Chunk, thread: u32) {}
