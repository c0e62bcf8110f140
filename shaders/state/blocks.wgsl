// 8-bit state. Twin: src/formats/blocks.rs.
//
// Eight neighbouring threads share a block, which keeps every access of a warp contiguous. They
// find the block's peaks in workgroup memory. Only one thread touches a block's scales in storage,
// so no barrier has to wait for storage.

// With guards, one sweep over the quads finds the peaks and a second one stores.
const GUARDED_SWEEPS = 2u;
const BLOCKS = THREADS * ROUNDS / 8u;

struct Block {
    old_scales: u32,
    // The bits of the largest magnitudes so far, which compare as the floats do. The sign bit of
    // the signed peak marks a block that needs guards.
    signed_peak: atomic<u32>,
    root_peak: atomic<u32>,
}

var<workgroup> attended_rounds: u32;
var<workgroup> blocks: array<Block, BLOCKS>;

fn block_of(chunk: Chunk, quad: Quad) -> u32 {
    // Only a round without a quad is out of range.
    return min((quad.index - chunk.quad) / 8u, BLOCKS - 1u);
}

fn block_count(chunk: Chunk) -> u32 {
    return min((chunk.len + 31u) / 32u - chunk.quad / 8u, BLOCKS);
}

// Returns the rounds to go through. Every thread must reach the barrier in every round, even with
// nothing to update.
fn open_state(chunk: Chunk, thread: u32, whole: u32) -> u32 {
    // A ragged last quad needs guards, and so does its block.
    let ragged = select(BLOCKS, (chunk.len / 4u - chunk.quad) / 8u, chunk.len % 4u != 0u);
    for (var block = thread; block < block_count(chunk); block += THREADS) {
        blocks[block].old_scales = state_buffer_0[chunk.scales + chunk.quad / 8u + block];
        atomicExchange(&blocks[block].signed_peak, select(0u, SIGN, block == ragged));
        atomicExchange(&blocks[block].root_peak, 0u);
    }
    if thread == 0u {
        attended_rounds = rounds_inside(chunk, 0u);
    }
    // This is a barrier too. It shows a compiler that all threads get the same value.
    return workgroupUniformLoad(&attended_rounds);
}

fn widen_state(chunk: Chunk, quad: Quad, stored: Words) -> State {
    let tops = int8_unpack(blocks[block_of(chunk, quad)].old_scales);
    let signed = int8_decode_signed(stored.state.slot_0.x, tops);
    if !HAS_SECOND {
        return State(signed, vec4(0.0), vec4(0.0));
    }
    let root = int8_decode_root(stored.state.slot_1.x, tops);
    return State(signed * root, root * root, vec4(0.0));
}

// The codes must wait for the block's peaks, so this gives the floats that they will stand for.
fn narrow_state(stored: Words, x: Lanes, noise: vec4u, moves: vec4<bool>) -> StateWords {
    var signed = x.state.slot_0;
    var root = vec4(0.0);
    if HAS_SECOND {
        // A zero root is common, as in the unused rows of an embedding, so it must not need guards.
        root = sqrt(x.state.slot_1);
        signed = select(vec4(0.0), signed / root, root > vec4(0.0));
    }
    unguarded_size += largest_magnitude(signed) + largest_magnitude(root);
    return StateWords(bitcast<vec4u>(signed), bitcast<vec4u>(root), vec4(0u));
}

// Tells the block's other threads of the quad's peaks, or that it needs guards.
fn announce(chunk: Chunk, quad: Quad, outcome: Outcome) {
    let block = block_of(chunk, quad);
    let signed = largest_magnitude(bitcast<vec4f>(outcome.words.state.slot_0));
    let own = bitcast<vec2u>(vec2(signed, largest_magnitude(bitcast<vec4f>(outcome.words.state.slot_1))));
    atomicMax(&blocks[block].signed_peak, select(own.x | select(0u, SIGN, guarded), SIGN, outcome.needs_guards));
    if HAS_SECOND {
        atomicMax(&blocks[block].root_peak, select(own.y, 0u, outcome.needs_guards));
    }
}

fn wait_for_neighbours() {
    workgroupBarrier();
}

fn peaks(block: u32) -> vec2u {
    return vec2(atomicLoad(&blocks[block].signed_peak), atomicLoad(&blocks[block].root_peak));
}

fn tops_of(peak: vec2u) -> vec2u {
    let peaks = bitcast<vec2f>(peak);
    return int8_tops(vec2(abs(peaks.x), peaks.y), HAS_SECOND);
}

// If any quad of a block needs guards, none of them is stored.
fn store_state(chunk: Chunk, quad: Quad, outcome: Outcome, present: bool) -> bool {
    let peak = peaks(block_of(chunk, quad));
    if !present || (!guarded && peak.x >= SIGN) {
        return false;
    }
    let tops = tops_of(peak);
    let gain = SIGNED_TOP / bitcast<f32>(tops.x);
    let signed = bitcast<vec4f>(outcome.words.state.slot_0);
    let root = bitcast<vec4f>(outcome.words.state.slot_1);
    store_state_0(chunk, quad, vec4(int8_encode_signed(signed, gain, lower_noise(outcome.noise))));
    store_state_1(chunk, quad, vec4(int8_encode_root(root, tops, upper_noise(outcome.noise))));
    return true;
}

fn close_state(chunk: Chunk, thread: u32) {
    for (var block = thread; block < block_count(chunk); block += THREADS) {
        // A block without peaks was either passed over or is all zero, so its scales can stay.
        let peak = peaks(block);
        if ((peak.x & ~SIGN) | peak.y) != 0u {
            state_buffer_0[chunk.scales + chunk.quad / 8u + block] = int8_pack(tops_of(peak));
        }
    }
}
