// Adds up the squared gradients of rows and of columns, in parts that `fold` then joins.
//
// One thread finds a part by itself, and adds it to the part's place in the pool's buffer. Two
// pieces of a tensor may share a place, so they are never in one dispatch. The sign bit of a
// place marks it as visited, which hidden rows and skipped steps are not.

// The rows in a column's part. That many of the largest squares still fit an f32.
const STRIP = 256u;

// Every `stride` elements from `first` on, `width` of them that lie in one quad. Only those from
// `begin` to before `end` count. All are positions in the tensor.
struct Walk {
    first: u32,
    stride: u32,
    width: u32,
    begin: u32,
    end: u32,
}

fn quad_at(chunk: Chunk, element: u32) -> Quad {
    let index = (element - chunk.start) / 4u;
    return Quad(index, min(chunk.len - 4u * index, 4u));
}

fn penalty(numbers: Numbers) -> f32 {
    return numbers.step.options[PENALTY / 4u][PENALTY % 4u];
}

// The squares of the gradients at one stop, as the rule will see them. One that is not finite
// counts as zero.
fn guarded_squares(chunk: Chunk, numbers: Numbers, walk: Walk, element: u32) -> vec4f {
    let quad = quad_at(chunk, element);
    let bits = widen_grads(load_grads(chunk, quad));
    let begin = max(element, walk.begin);
    let len = min(element + walk.width, walk.end) - begin;
    var counts = is_finite(bits) & (first_element(chunk, quad) + vec4(0u, 1u, 2u, 3u) - begin < vec4(len));
    var grad = bitcast<vec4f>(select(vec4(0u), bits, counts));
    if numbers.grad_shift != 0u {
        grad = shift_down(grad, numbers.grad_shift);
    }
    grad = within(grad * numbers.step.grad_scale, select(HUGE, numbers.grad_limit, CLIPS_VALUES));
    if penalty(numbers) != 0.0 {
        let weight = full_weights(load_weights(chunk, quad), load_master(chunk, quad));
        counts &= is_finite(weight);
        grad = select(vec4(0.0), add_scaled(grad, bitcast<vec4f>(weight), penalty(numbers)), counts);
    }
    grad = min(abs(grad), vec4(SQUARABLE));
    return grad * grad;
}

// Past the walk's `last` stop, this loads that one again and gives zeros.
fn plain_grads(chunk: Chunk, walk: Walk, index: u32, last: u32, scale: f32) -> vec4f {
    let quad = Quad((walk.first - chunk.start) / 4u + min(index, last) * (walk.stride / 4u), 4u);
    return bitcast<vec4f>(widen_grads(load_grads(chunk, quad))) * select(0.0, scale, index <= last);
}

// For whole quads and no guards. A gradient that is large or not finite shows in the result. The
// loop is written out, so that four loads are in flight together.
fn plain_sums(chunk: Chunk, walk: Walk, last: u32, scale: f32) -> vec4f {
    var sums = vec4(0.0);
    for (var index = 0u; index <= last; index += 4u) {
        let a = plain_grads(chunk, walk, index, last, scale);
        let b = plain_grads(chunk, walk, index + 1u, last, scale);
        let c = plain_grads(chunk, walk, index + 2u, last, scale);
        let d = plain_grads(chunk, walk, index + 3u, last, scale);
        sums += fma(a, a, b * b) + fma(c, c, d * d);
    }
    return sums;
}

// The sum in each lane.
fn sum_along(chunk: Chunk, numbers: Numbers, pool: Pool, walk: Walk) -> vec4f {
    let last = (walk.end - 1u - walk.first) / walk.stride;
    if pool.columns % 4u == 0u && !CLIPS_VALUES && numbers.grad_shift == 0u && penalty(numbers) == 0.0 {
        let sums = plain_sums(chunk, walk, last, numbers.step.grad_scale);
        if is_below(dot(sums, vec4(1.0)), SQUARABLE * SQUARABLE) {
            return sums;
        }
    }
    var sums = vec4(0.0);
    // In fours, as above, since a long chain of additions would lose digits.
    for (var index = 0u; index <= last; index += 4u) {
        var four = vec4(0.0);
        for (var stop = index; stop <= min(index + 3u, last); stop++) {
            four += guarded_squares(chunk, numbers, walk, walk.first + stop * walk.stride);
        }
        sums += four;
    }
    return sums;
}

fn add_to_part(at: u32, sum: f32, len: u32) {
    let added = bitcast<f32>(POOL_BUFFER[at] & ~SIGN) + sum * (1.0 / f32(len));
    POOL_BUFFER[at] = bitcast<u32>(added) | SIGN;
}

// A row's parts take its quads in turns, so that neighbouring threads read neighbouring memory.
fn sum_row(chunk: Chunk, numbers: Numbers, pool: Pool, row: u32, part: u32, parts: u32) {
    let begin = max(row * pool.columns, chunk.start);
    let end = min((row + 1u) * pool.columns, chunk.start + chunk.len);
    let first = (begin & ~3u) + 4u * part;
    if first < end && visible_lanes(chunk, quad_at(chunk, begin))[begin % 4u] {
        let sums = sum_along(chunk, numbers, pool, Walk(first, 4u * parts, 4u, begin, end));
        add_to_part(pool.row_sums + row * pool.row_parts + part, dot(sums, vec4(1.0)), pool.columns);
    }
}

// Strips are counted through all matrices.
fn strip_of(pool: Pool, row: u32) -> u32 {
    return row / pool.rows * pool.column_parts + row % pool.rows / STRIP;
}

fn sum_columns(chunk: Chunk, numbers: Numbers, pool: Pool, strip: u32, column: u32, width: u32) {
    let matrix = strip / pool.column_parts;
    let part = strip % pool.column_parts;
    let in_piece = chunk.start / pool.columns + u32(column < chunk.start % pool.columns);
    let row = max(matrix * pool.rows + part * STRIP, in_piece);
    let end = min((matrix * pool.rows + min((part + 1u) * STRIP, pool.rows)) * pool.columns, chunk.start + chunk.len);
    if column >= end - min(row * pool.columns, end) {
        return;
    }
    let sums = sum_along(chunk, numbers, pool, Walk(row * pool.columns + column, pool.columns, width, 0u, end));
    for (var lane = 0u; lane < width; lane++) {
        let at = pool.column_sums + (matrix * pool.columns + column + lane) * pool.column_parts + part;
        add_to_part(at, select(sums[lane], dot(sums, vec4(1.0)), width == 1u), pool.rows);
    }
}

@compute @workgroup_size(THREADS)
fn sum(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let index = workgroup_index(id, grid);
    if index >= dispatch.chunks {
        return;
    }
    let chunk = find_chunk(index);
    let numbers = read_numbers(chunk);
    if numbers.skipped {
        return;
    }
    // All threads of the piece's chunks share out its parts, wherever in the piece those lie.
    let pool = read_pool(chunk);
    let own = chunk.quad / ROUNDS + thread;
    let threads = ((chunk.len - 1u) / (4u * ROUNDS * THREADS) + 1u) * THREADS;
    let first_row = chunk.start / pool.columns;
    let last_row = (chunk.start + chunk.len - 1u) / pool.columns;

    let parts = min(pool.row_parts, (chunk.len + 3u) / 4u);
    for (var task = own; task < (last_row + 1u - first_row) * parts; task += threads) {
        sum_row(chunk, numbers, pool, first_row + task / parts, task % parts, parts);
    }
    if !FACTORED {
        return;
    }
    // Where quads do not span rows, a thread takes four columns at once. A piece that is shorter
    // than a row has only the columns from its first element on.
    let width = select(1u, 4u, pool.columns % 4u == 0u);
    let across = min(pool.columns, chunk.len) / width;
    let first_strip = strip_of(pool, first_row);
    for (var task = own; task < (strip_of(pool, last_row) + 1u - first_strip) * across; task += threads) {
        let column = (chunk.start % pool.columns + task % across * width) % pool.columns;
        sum_columns(chunk, numbers, pool, first_strip + task / across, column, width);
    }
}
