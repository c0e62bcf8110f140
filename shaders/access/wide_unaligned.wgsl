// 32-bit elements at any word. BUFFER is an array<u32>, because storing one component of a
// vector may rewrite all four, and another tensor may own the rest.

fn load_NAME(chunk: Chunk, quad: Quad) -> vec4u {
    let at = chunk.ARRAY + quad.index * 4u + min(vec4(0u, 1u, 2u, 3u), vec4(quad.len - 1u));
    return vec4(BUFFER[at.x], BUFFER[at.y], BUFFER[at.z], BUFFER[at.w]);
}

fn store_NAME(chunk: Chunk, quad: Quad, words: vec4u) {
    let at = chunk.ARRAY + quad.index * 4u;
    BUFFER[at] = words.x;
    if quad.len > 1u {
        BUFFER[at + 1u] = words.y;
    }
    if quad.len > 2u {
        BUFFER[at + 2u] = words.z;
    }
    if quad.len > 3u {
        BUFFER[at + 3u] = words.w;
    }
}
