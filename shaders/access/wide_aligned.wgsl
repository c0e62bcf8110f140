// 32-bit elements on 16-byte boundaries: one access per quad. BUFFER is an array<vec4u>.

fn load_NAME(chunk: Chunk, quad: Quad) -> vec4u {
    return BUFFER[chunk.ARRAY / 4u + quad.index];
}

fn store_NAME(chunk: Chunk, quad: Quad, words: vec4u) {
    BUFFER[chunk.ARRAY / 4u + quad.index] = words;
}
