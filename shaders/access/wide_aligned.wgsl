// 32-bit elements on 16-byte boundaries: one access per quad. BUFFER is an array<vec4u>.

fn load_ARRAY(word: u32, quad: Quad) -> vec4u {
    return BUFFER[word / 4u + quad.index];
}

fn store_ARRAY(word: u32, quad: Quad, lanes: vec4u) {
    BUFFER[word / 4u + quad.index] = lanes;
}
