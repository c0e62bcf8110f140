// 16-bit elements at any word. BUFFER is an array<u32>.

fn load_ARRAY(word: u32, quad: Quad) -> vec4u {
    let at = word + quad.index * 2u;
    return split_halves(vec2(BUFFER[at], BUFFER[at + u32(quad.inside.z)]));
}

fn store_ARRAY(word: u32, quad: Quad, lanes: vec4u) {
    let at = word + quad.index * 2u;
    let words = join_halves(lanes);
    BUFFER[at] = words.x;
    if quad.inside.z {
        BUFFER[at + 1u] = words.y;
    }
}
