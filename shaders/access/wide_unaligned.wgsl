// 32-bit elements at any word. BUFFER is an array<u32>, because storing one component of a
// vector may rewrite all four, and another tensor may own the rest.

fn load_ARRAY(word: u32, quad: Quad) -> vec4u {
    let at = word + quad.index * 4u + min(vec4(0u, 1u, 2u, 3u), vec4(quad.len - 1u));
    return vec4(BUFFER[at.x], BUFFER[at.y], BUFFER[at.z], BUFFER[at.w]);
}

fn store_ARRAY(word: u32, quad: Quad, lanes: vec4u) {
    let at = word + quad.index * 4u;
    BUFFER[at] = lanes.x;
    if quad.inside.y {
        BUFFER[at + 1u] = lanes.y;
    }
    if quad.inside.z {
        BUFFER[at + 2u] = lanes.z;
    }
    if quad.inside.w {
        BUFFER[at + 3u] = lanes.w;
    }
}
