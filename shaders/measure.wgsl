// Reads the gradients once and leaves each chunk's totals for `decide`.

@group(0) @binding(0) var<storage, read_write> partials: array<Totals>;
@group(0) @binding(3) var<uniform> loss_scale: f32;

// The words of the next of `rounds`, or zeros if none is left.
fn next_words(chunk: Chunk, thread: u32, rounds: ptr<function, u32>) -> vec4u {
    let round = take_round(rounds);
    var words = vec4(0u);
    if round != 0u {
        words = load_grads(chunk, whole_quad(chunk, thread, round));
    }
    return words;
}

fn add_squares(sums: vec4f, words: vec4u, unit: f32) -> vec4f {
    let grad = bitcast<vec4f>(widen_grads(words)) * unit;
    return fma(grad, grad, sums);
}

// The sum of squares over whole quads. A gradient that is large or not finite shows in the result.
fn unguarded_squares(chunk: Chunk, thread: u32, whole: u32, shift: u32) -> f32 {
    let unit = bitcast<f32>((127u - shift) << 23u);
    var sums = vec4(0.0);
    var rounds = whole;
    // The loop is written out, so that four loads are in flight together.
    while rounds != 0u {
        let a = next_words(chunk, thread, &rounds);
        let b = next_words(chunk, thread, &rounds);
        let c = next_words(chunk, thread, &rounds);
        let d = next_words(chunk, thread, &rounds);
        sums = add_squares(add_squares(add_squares(add_squares(sums, a, unit), b, unit), c, unit), d, unit);
    }
    return (sums.x + sums.y) + (sums.z + sums.w);
}

// Right for any quad and any gradient.
fn guarded_totals(chunk: Chunk, quad: Quad, shift: u32) -> Totals {
    let bits = select(vec4(0u), widen_grads(load_grads(chunk, quad)), visible_lanes(chunk, quad));
    let finite = is_finite(bits);
    let grad = shift_down(bitcast<vec4f>(select(vec4(0u), bits, finite)), shift);
    let large = any(abs(grad) > vec4(LARGE));
    let scaled = shift_down(grad, select(0u, SHRINK, large));
    let squares = dot(scaled, scaled);
    return Totals(select(squares, 0.0, large), select(0.0, squares, large), count_lanes(!finite));
}

@compute @workgroup_size(THREADS)
fn measure(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let index = workgroup_index(id, grid);
    if index >= dispatch.chunks {
        return;
    }
    let chunk = find_chunk(index);
    let rounds = find_rounds(chunk, thread);
    let shift = measuring_shift(loss_scale);
    var own = Totals(unguarded_squares(chunk, thread, rounds.whole, shift), 0.0, 0u);
    var left = rounds.visible & ~rounds.whole;
    if !is_below(own.squares, LARGE * LARGE) {
        own = Totals();
        left = rounds.visible;
    }
    while left != 0u {
        own = add_totals(own, guarded_totals(chunk, any_quad(chunk, thread, take_round(&left)), shift));
    }
    let totals = workgroup_totals(own, thread);
    if thread == 0u {
        partials[chunk.partial] = totals;
    }
}
