// 16-bit elements on 8-byte boundaries: one access per quad. BUFFER is an array<vec2u>.

fn load_NAME(chunk: Chunk, quad: Quad) -> vec4u {
    return vec4(BUFFER[chunk.ARRAY / 2u + quad.index], 0u, 0u);
}

fn store_NAME(chunk: Chunk, quad: Quad, words: vec4u) {
    BUFFER[chunk.ARRAY / 2u + quad.index] = words.xy;
}
