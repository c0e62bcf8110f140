// A tensor without a mask: every element takes the step.

fn visible_lanes(chunk: Chunk, quad: Quad) -> vec4<bool> {
    return lanes_inside(quad);
}

fn find_rounds(chunk: Chunk, thread: u32) -> Rounds {
    return unmasked_rounds(chunk, thread);
}
