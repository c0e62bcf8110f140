// Finds a workgroup's elements in the plan. src/gpu/table.rs writes it.
//
// A piece is a run of one tensor that lies within one dispatch's bindings. A workgroup takes one
// chunk of it, in up to ROUNDS rounds of THREADS neighbouring quads of four elements.

struct Dispatch {
    table: u32,
    chunks: u32,
}

@group(0) @binding(2) var<uniform> dispatch: Dispatch;

struct Chunk {
    tensor: u32,
    // The piece's first element in the tensor, and its length.
    start: u32,
    len: u32,
    // The chunk's first quad in the piece.
    quad: u32,
    partial: u32,
    // Where the piece begins in each binding, in words.
    weights: u32,
    grads: u32,
    state_0: u32,
    state_1: u32,
    state_2: u32,
    scales: u32,
    master: u32,
    average: u32,
    mask: u32,
    column_rates: u32,
    // Which binding holds the weights and which the gradients, if the dispatch has several.
    weights_slot: u32,
    grads_slot: u32,
    // Where in the plan the numbers are that only some kernels need.
    extras: u32,
}

fn plan_word(at: u32) -> u32 {
    return plan[at / 4u][at % 4u];
}

// The plan has a `PieceEntry` for each piece, with the fields of a `Chunk` in the same order.
fn find_chunk(index: u32) -> Chunk {
    let at = plan_word(dispatch.table + index);
    let a = plan[at];
    let b = plan[at + 1u];
    let c = plan[at + 2u];
    let d = plan[at + 3u];
    let in_piece = index - a.w;
    return Chunk(
        a.x, a.y, a.z, in_piece * THREADS * ROUNDS, b.x + in_piece,
        b.y, b.z, b.w, c.x, c.y, c.z, c.w, d.x, d.y, d.z, d.w & 0xffffu, d.w >> 16u, at + 4u,
    );
}

struct Quad {
    // Its place in the piece.
    index: u32,
    // How many of its elements lie within the piece.
    len: u32,
}

// A set of rounds has one bit for each. This removes the first from the set and returns its bit,
// or zero if the set is empty.
fn take_round(rounds: ptr<function, u32>) -> u32 {
    let before = *rounds;
    *rounds &= before - 1u;
    return before ^ *rounds;
}

// For a round whose quad is known to have four elements.
fn whole_quad(chunk: Chunk, thread: u32, round: u32) -> Quad {
    return Quad(chunk.quad + countOneBits(round - 1u) * THREADS + thread, 4u);
}

fn any_quad(chunk: Chunk, thread: u32, round: u32) -> Quad {
    let index = whole_quad(chunk, thread, round).index;
    return Quad(index, min(chunk.len - min(4u * index, chunk.len), 4u));
}

fn lanes_inside(quad: Quad) -> vec4<bool> {
    return vec4(0u, 1u, 2u, 3u) < vec4(quad.len);
}

// The position in the tensor of the quad's first element.
fn first_element(chunk: Chunk, quad: Quad) -> u32 {
    return chunk.start + 4u * quad.index;
}

// The positions of all four. Lanes past the end of the piece repeat its last element.
fn elements(chunk: Chunk, quad: Quad) -> vec4u {
    return chunk.start + min(4u * quad.index + vec4(0u, 1u, 2u, 3u), vec4(chunk.len - 1u));
}

// The rounds in which the thread has one of the first `quads` quads of the piece.
fn rounds_before(chunk: Chunk, thread: u32, quads: u32) -> u32 {
    let rounds = min((quads - chunk.quad + THREADS - 1u - thread) / THREADS, ROUNDS);
    return select((1u << rounds) - 1u, 0xffffffffu, ROUNDS == 32u && rounds == 32u);
}

fn rounds_inside(chunk: Chunk, thread: u32) -> u32 {
    return rounds_before(chunk, thread, (chunk.len + 3u) / 4u);
}

// The rounds in which a thread has elements that take the step.
struct Rounds {
    // At least one element does.
    visible: u32,
    // All four do.
    whole: u32,
}

fn unmasked_rounds(chunk: Chunk, thread: u32) -> Rounds {
    return Rounds(rounds_inside(chunk, thread), rounds_before(chunk, thread, chunk.len / 4u));
}
