// 16-bit elements on 8-byte boundaries: one access per quad. BUFFER is an array<vec2u>.

fn load_ARRAY(word: u32, quad: Quad) -> vec4u {
    return split_halves(BUFFER[word / 2u + quad.index]);
}

fn store_ARRAY(word: u32, quad: Quad, lanes: vec4u) {
    BUFFER[word / 2u + quad.index] = join_halves(lanes);
}
