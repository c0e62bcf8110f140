// Finds a workgroup's elements in the plan. src/gpu/table.rs writes it.
//
// A piece is a run of one tensor that lies within one dispatch's bindings. A workgroup takes one
// chunk of it, in up to ROUNDS rounds of THREADS neighbouring quads of four elements.

struct Dispatch {
    table: u32,
    chunks: u32,
}

@group(0) @binding(1) var<storage, read> plan: array<u32>;
@group(0) @binding(2) var<uniform> dispatch: Dispatch;
@group(1) @binding(5) var<storage, read> mask: array<u32>;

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
    first: u32,
    second: u32,
    third: u32,
    master: u32,
    average: u32,
    scales: u32,
    mask: u32,
    column_rates: u32,
}

fn workgroup_index(id: vec3u, grid: vec3u) -> u32 {
    return id.y * grid.x + id.x;
}

fn find_chunk(index: u32) -> Chunk {
    let at = plan[dispatch.table + index];
    let in_piece = index - plan[at + 3u];
    return Chunk(
        plan[at], plan[at + 1u], plan[at + 2u], in_piece * THREADS * ROUNDS, plan[at + 4u] + in_piece,
        plan[at + 5u], plan[at + 6u], plan[at + 7u], plan[at + 8u], plan[at + 9u], plan[at + 10u],
        plan[at + 11u], plan[at + 12u], plan[at + 13u], plan[at + 14u],
    );
}

struct Quad {
    index: u32,
    // How many of its elements lie within the piece.
    len: u32,
    // Their positions in the tensor. Lanes past the end repeat the last one.
    elements: vec4u,
    inside: vec4<bool>,
}

// `rounds` has one bit for each round that is still to do.
fn next_quad(chunk: Chunk, thread: u32, rounds: u32) -> Quad {
    let index = chunk.quad + firstTrailingBit(rounds) * THREADS + thread;
    let lanes = index * 4u + vec4(0u, 1u, 2u, 3u);
    let len = min(chunk.len - min(lanes.x, chunk.len), 4u);
    return Quad(index, len, chunk.start + min(lanes, vec4(chunk.len - 1u)), lanes < vec4(chunk.len));
}

fn visible_lanes(chunk: Chunk, quad: Quad) -> vec4<bool> {
    if !MASKED {
        return quad.inside;
    }
    let at = chunk.mask + (quad.elements / ROW_LEN - chunk.start / ROW_LEN);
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
    return quad.inside & (flags != vec4(0u));
}

fn rounds_inside(chunk: Chunk, thread: u32) -> u32 {
    let quads = (chunk.len + 3u) / 4u - chunk.quad;
    let rounds = min((quads + THREADS - 1u - thread) / THREADS, ROUNDS);
    return select((1u << rounds) - 1u, 0xffffffffu, rounds == 32u);
}

// Reading all of a thread's flags first keeps those loads in flight together, and lets
// threads that run in lockstep pass over different hidden rows at once.
fn rounds_visible(chunk: Chunk, thread: u32) -> u32 {
    let inside = rounds_inside(chunk, thread);
    if !MASKED {
        return inside;
    }
    var visible = 0u;
    for (var rounds = inside; rounds != 0u; rounds &= rounds - 1u) {
        let seen = any(visible_lanes(chunk, next_quad(chunk, thread, rounds)));
        visible |= select(0u, rounds & (0u - rounds), seen);
    }
    return visible;
}

// For a round from `rounds_visible`. A quad within one row is then known to be visible.
fn visited_lanes(chunk: Chunk, quad: Quad) -> vec4<bool> {
    if ROW_LEN % 4u == 0u {
        return quad.inside;
    }
    return visible_lanes(chunk, quad);
}
