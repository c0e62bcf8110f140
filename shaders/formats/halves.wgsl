// What the 16-bit formats share. A quad is the first two words, with the first value in the low half.

// Puts each value in the upper half of its lane.
fn spread_halves(words: vec4u) -> vec4u {
    return vec4(words.x << 16u, words.x & 0xffff0000u, words.y << 16u, words.y & 0xffff0000u);
}

// Packs the upper half of each lane.
fn gather_halves(lanes: vec4u) -> vec4u {
    return vec4((lanes.xz >> vec2(16u)) | (lanes.yw & vec2(0xffff0000u)), 0u, 0u);
}

fn merge_halves(old: vec4u, fresh: vec4u, chosen: vec4<bool>) -> vec4u {
    let bits = gather_halves(select(vec4(0u), vec4(0xffffffffu), chosen));
    return (old & ~bits) | (fresh & bits);
}
