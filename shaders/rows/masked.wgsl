// A tensor with a mask, which has one flag for each row of ROW_LEN elements.

@group(1) @binding(0) var<storage, read> mask: array<u32>;

fn visible_lanes(chunk: Chunk, quad: Quad) -> vec4<bool> {
    let at = chunk.mask + (elements(chunk, quad) / ROW_LEN - chunk.start / ROW_LEN);
    var flags = vec4(mask[at.x]);
    if ROW_LEN % 4u != 0u {
        flags.w = mask[at.w];
        if ROW_LEN > 2u {
            // A quad meets two rows at most.
            flags = select(flags.wwww, flags.xxxx, at == at.xxxx);
        } else {
            flags = vec4(flags.x, mask[at.y], mask[at.z], flags.w);
        }
    }
    return lanes_inside(quad) & (flags != vec4(0u));
}

// The round's bit if any of its lanes is visible, and the same if all are.
fn look_at(chunk: Chunk, thread: u32, round: u32) -> vec2u {
    let lanes = visible_lanes(chunk, whole_quad(chunk, thread, round));
    return select(vec2(0u), vec2(round), vec2(any(lanes), all(lanes)));
}

// Reading all of a thread's flags first lets threads that run in lockstep pass over different
// hidden rows at once. The loop is written out, so that four loads are in flight together.
fn find_rounds(chunk: Chunk, thread: u32) -> Rounds {
    let unmasked = unmasked_rounds(chunk, thread);
    var seen = vec2(0u);
    for (var round = 1u; (unmasked.visible & round) != 0u; round <<= 4u) {
        seen |= look_at(chunk, thread, round) | look_at(chunk, thread, round << 1u)
            | look_at(chunk, thread, round << 2u) | look_at(chunk, thread, round << 3u);
    }
    return Rounds(unmasked.visible & seen.x, unmasked.whole & seen.y);
}
