// 8-bit state. Eight neighbouring threads share a block, and agree on its scales at a barrier.
// Twin: src/formats/blocks.rs.

// Every thread must reach the barrier in every round, even with nothing to update.
const LOCKSTEP = true;

@group(1) @binding(2) var<storage, read_write> first: array<u32>;
@group(1) @binding(3) var<storage, read_write> second: array<u32>;

// Two halves used in turn, so that a round needs only one barrier.
var<workgroup> thread_peaks: array<vec2f, 2u * THREADS>;

struct StoredState {
    first: u32,
    second: u32,
    scales: u32,
}

fn rounds_to_update(chunk: Chunk, thread: u32) -> u32 {
    return rounds_inside(chunk, 0u);
}

fn lanes_to_update(chunk: Chunk, quad: Quad) -> vec4<bool> {
    return visible_lanes(chunk, quad);
}

fn load_state(chunk: Chunk, quad: Quad) -> StoredState {
    var stored = StoredState(first[chunk.first + quad.index], 0u, first[chunk.scales + quad.index / 8u]);
    if HAS_SECOND {
        stored.second = second[chunk.second + quad.index];
    }
    return stored;
}

fn split_bytes(word: u32) -> vec4u {
    return (vec4(word) >> vec4(0u, 8u, 16u, 24u)) & vec4(0xffu);
}

fn join_bytes(lanes: vec4u) -> u32 {
    return lanes.x | (lanes.y << 8u) | (lanes.z << 16u) | (lanes.w << 24u);
}

fn widen_state(stored: StoredState) -> Values {
    var x = Values();
    x.first = int8_decode_signed(split_bytes(stored.first), stored.scales);
    if HAS_SECOND {
        let root = int8_decode_root(split_bytes(stored.second), stored.scales);
        x.first *= root;
        x.second = root * root;
    }
    return x;
}

fn largest(x: vec4f) -> f32 {
    return max(max(x.x, x.y), max(x.z, x.w));
}

fn store_state(chunk: Chunk, quad: Quad, thread: u32, rounds: u32, change: StateChange) {
    var coded = change.values.first;
    var root = vec4(0.0);
    if HAS_SECOND {
        root = sqrt(change.values.second);
        coded = ratio(coded, root);
    }

    let turn = (firstTrailingBit(rounds) & 1u) * THREADS;
    thread_peaks[turn + thread] = vec2(largest(abs(coded)), largest(root));
    workgroupBarrier();
    // The block's other threads must have read the old scales before they are replaced.
    storageBarrier();
    let block = turn + (thread & ~7u);
    var peaks = thread_peaks[block];
    for (var i = 1u; i < 8u; i++) {
        peaks = max(peaks, thread_peaks[block + i]);
    }

    if any(change.live) {
        let scales = int8_scales(peaks.x, peaks.y, HAS_SECOND);
        let gain = SIGNED_TOP / int8_peak(scales);
        first[chunk.first + quad.index] = join_bytes(int8_encode_signed(coded, gain, lower_noise(change.noise)));
        if HAS_SECOND {
            second[chunk.second + quad.index] = join_bytes(int8_encode_root(root, scales, upper_noise(change.noise)));
        }
        if thread % 8u == 0u {
            first[chunk.scales + quad.index / 8u] = scales;
        }
    }
}
