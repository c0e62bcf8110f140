// Divides each matrix of a batch by its norm, in two dispatches with a workgroup for each slice of
// a matrix. Sizes are padded to multiples of four. The padding holds whatever the last batch left,
// so it is zeroed here.

struct Normalization {
    slices: u32,
    rows: u32,
    columns: u32,
    // Of a padded matrix and of one of its rows, in vectors of four.
    size: u32,
    row: u32,
    eps: f32,
    factor: f32,
}

// A sum of squares, taken after dividing the values by 2^exponent. So it neither overflows nor
// vanishes, whatever their size.
struct Totals {
    // Biased by 127, as in a float.
    exponent: u32,
    squares: f32,
}

@group(0) @binding(0) var<uniform> job: Normalization;
@group(0) @binding(1) var<storage, read_write> values: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> partials: array<Totals>;

// 2^-exponent.
fn inverse_power(exponent: u32) -> f32 {
    return bitcast<f32>((254u - exponent) << 23u);
}

fn squares_at(totals: Totals, exponent: u32) -> f32 {
    return shift_down(vec4(totals.squares), min(2u * (exponent - totals.exponent), 255u)).x;
}

fn add_totals(a: Totals, b: Totals) -> Totals {
    let exponent = max(a.exponent, b.exponent);
    return Totals(exponent, squares_at(a, exponent) + squares_at(b, exponent));
}

fn without_padding(matrix: u32, at: u32) -> vec4f {
    let in_row = 4u * (at % job.row) + vec4(0u, 1u, 2u, 3u) < vec4(job.columns);
    return select(vec4(0.0), values[matrix * job.size + at], in_row & vec4(at / job.row < job.rows));
}

@compute @workgroup_size(THREADS)
fn sum_squares(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    var own = Totals();
    for (var at = id.x * THREADS + thread; at < job.size; at += job.slices * THREADS) {
        let quad = without_padding(id.y, at);
        // Within these bounds the power is a normal number, and eps times it is finite.
        let exponent = clamp(bitcast<u32>(largest_magnitude(quad)) >> 23u, 27u, 253u);
        let scaled = quad * inverse_power(exponent);
        own = add_totals(own, Totals(exponent, dot(scaled, scaled)));
    }
    let totals = workgroup_totals(own, thread);
    if thread == 0u {
        partials[id.y * job.slices + id.x] = totals;
    }
}

@compute @workgroup_size(THREADS)
fn divide(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    var totals = Totals();
    for (var slice = 0u; slice < job.slices; slice++) {
        totals = add_totals(totals, partials[id.y * job.slices + slice]);
    }
    let unit = inverse_power(totals.exponent);
    // The floor keeps a matrix of zeros finite when eps is zero.
    let factor = job.factor / max(max(sqrt(totals.squares), job.eps * unit), 0x1p-60f);
    for (var at = id.x * THREADS + thread; at < job.size; at += job.slices * THREADS) {
        // The clamp changes nothing. It stops a compiler from merging the two factors, whose
        // product may be subnormal.
        values[id.y * job.size + at] = clamp(without_padding(id.y, at) * unit, vec4(-4.0), vec4(4.0)) * factor;
    }
}
