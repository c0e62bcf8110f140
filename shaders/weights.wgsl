// Weights as the rules see them, and their moving average. Twin: src/formats/weights.rs.

// The master copy counts only while it rounds to the 16-bit weight. So it needs no
// initialising, and a weight that the caller overwrites is not lost.
fn full_weights(stored: vec4u, master: vec4u) -> vec4f {
    let current = vec4(MASTER) & (narrow_weights(master, vec4(0u), false) == stored);
    return bitcast<vec4f>(select(widen_weights(stored), master, current));
}

fn load_master(chunk: Chunk, quad: Quad) -> vec4u {
    if MASTER {
        return load_extra(chunk.master, quad);
    }
    return vec4(0u);
}

// All-zero bits mark an element that has no average yet; a true zero is stored as -0.
fn next_average(stored: vec4u, weight: vec4f, share: f32) -> vec4u {
    let old = bitcast<vec4f>(stored);
    let moved = within(old + share * within(weight - old, HUGE), HUGE);
    let bits = bitcast<vec4u>(select(moved, weight, stored == vec4(0u)));
    return select(bits, vec4(SIGN), bits == vec4(0u));
}
