// 8-bit codes, of which a quad fills one word. BUFFER is an array<u32>.

fn load_NAME(chunk: Chunk, quad: Quad) -> vec4u {
    return vec4(BUFFER[chunk.ARRAY + quad.index], 0u, 0u, 0u);
}

fn store_NAME(chunk: Chunk, quad: Quad, words: vec4u) {
    BUFFER[chunk.ARRAY + quad.index] = words.x;
}
