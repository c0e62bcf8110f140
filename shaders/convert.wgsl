// Takes state to another format, rounding to nearest, with one thread a block of 32 elements.
// Twin: src/model/coded_state.rs.

struct Conversion {
    // Where the first moment, the second and the scales begin, in words. The scales lie in the
    // buffer of the first moment.
    source_words: vec4u,
    target_words: vec4u,
    // The bytes of an element: 4, 2 or 1.
    source_bytes: u32,
    target_bytes: u32,
    // Whether there is a second moment, which 8-bit state codes together with the first.
    has_second: u32,
    // Whether the one target is to get the second moment.
    takes_second: u32,
    len: u32,
    padding: array<u32, 3>,
}

@group(0) @binding(0) var<storage, read> job: Conversion;
@group(0) @binding(1) var<storage, read> old_first: array<u32>;
@group(0) @binding(2) var<storage, read> old_second: array<u32>;
@group(0) @binding(3) var<storage, read_write> new_first: array<u32>;
@group(0) @binding(4) var<storage, read_write> new_second: array<u32>;

struct Moments {
    first: vec4f,
    second: vec4f,
}

// Lanes past the end are zero.
fn read_moments(quad: u32) -> Moments {
    // A quad has as many words as an element has bytes.
    let at = job.source_words.xy + quad * job.source_bytes;
    var first = vec4(0u);
    var second = vec4(0u);
    for (var word = 0u; word < job.source_bytes; word++) {
        first[word] = old_first[at.x + word];
        if job.has_second != 0u {
            second[word] = old_second[at.y + word];
        }
    }
    var x = Moments(bitcast<vec4f>(first), bitcast<vec4f>(second));
    if job.source_bytes == 2u {
        x = Moments(bitcast<vec4f>(bf16_widen(first)), bitcast<vec4f>(bf16_widen(second)));
    } else if job.source_bytes == 1u {
        let tops = int8_unpack(old_first[job.source_words.z + quad / 8u]);
        let root = select(vec4(1.0), int8_decode_root(second.x, tops), job.has_second != 0u);
        x = Moments(int8_decode_signed(first.x, tops) * root, root * root);
    }
    let inside = 4u * quad + vec4(0u, 1u, 2u, 3u) < vec4(job.len);
    return Moments(select(vec4(0.0), x.first, inside), select(vec4(0.0), x.second, inside));
}

// What the codes stand for: the signed values, and the roots.
fn read_coded(quad: u32) -> Moments {
    let x = read_moments(quad);
    if job.has_second == 0u {
        return Moments(x.first, vec4(0.0));
    }
    // Taking the magnitude turns -0 into 0, whose bits the codes rely on.
    let root = abs(sqrt(x.second));
    return Moments(select(vec4(0.0), x.first / root, root > vec4(0.0)), root);
}

fn write_codes(start: u32, end: u32) {
    var peaks = vec2(0.0);
    for (var quad = start; quad < end; quad++) {
        let x = read_coded(quad);
        peaks = max(peaks, vec2(largest_magnitude(x.first), largest_magnitude(x.second)));
    }
    let tops = int8_tops(peaks, job.has_second != 0u);
    let halfway = vec4(0x8000u);
    new_first[job.target_words.z + start / 8u] = int8_pack(tops);
    for (var quad = start; quad < end; quad++) {
        let x = read_coded(quad);
        new_first[job.target_words.x + quad] = int8_encode_signed(x.first, SIGNED_TOP / bitcast<f32>(tops.x), halfway);
        if job.has_second != 0u {
            new_second[job.target_words.y + quad] = int8_encode_root(x.second, tops, halfway);
        }
    }
}

@compute @workgroup_size(THREADS)
fn convert(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) grid: vec3u) {
    let start = 8u * (id.y * grid.x * THREADS + id.x);
    let end = min(start + 8u, (job.len + 3u) / 4u);
    if start < end && job.target_bytes == 1u {
        write_codes(start, end);
        return;
    }
    for (var quad = start; quad < end; quad++) {
        let x = read_moments(quad);
        let values = select(x.first, x.second, job.takes_second != 0u);
        let words = select(bitcast<vec4u>(values), bf16_narrow(values, vec4(0u), false), job.target_bytes == 2u);
        for (var word = 0u; word < job.target_bytes; word++) {
            new_first[job.target_words.x + quad * job.target_bytes + word] = words[word];
        }
    }
}
