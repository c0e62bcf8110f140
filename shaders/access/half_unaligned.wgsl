// 16-bit elements at any word. BUFFER is an array<u32>.

fn load_NAME(chunk: Chunk, quad: Quad) -> vec4u {
    let at = chunk.ARRAY + quad.index * 2u;
    return vec4(BUFFER[at], BUFFER[at + u32(quad.len > 2u)], 0u, 0u);
}

fn store_NAME(chunk: Chunk, quad: Quad, words: vec4u) {
    let at = chunk.ARRAY + quad.index * 2u;
    BUFFER[at] = words.x;
    if quad.len > 2u {
        BUFFER[at + 1u] = words.y;
    }
}
