// The update of a rule that pools. In a tensor that has a pool, the array in SLOT loads as the
// elements' estimates, and stores nothing. Tensors with and without one share a dispatch.

var<private> pool: Pool;

fn open_pool(chunk: Chunk) {
    pool = read_pool(chunk);
}

fn is_pooled() -> bool {
    return pool.columns != 0u;
}

// `x / len` for an x below `len + 3`, which saves a division for each lane.
fn laps(x: vec4u, len: u32) -> vec4u {
    return select(vec4u(x >= vec4(len)), x, len == 1u) + vec4u(x == vec4(select(MAX_COUNT, 4u, len == 2u)));
}

fn pool_values(at: vec4u) -> vec4f {
    return bitcast<vec4f>(vec4(pool_word(at.x), pool_word(at.y), pool_word(at.z), pool_word(at.w)));
}

// Unless the pool is factored, compilers drop the loads of the column moments.
fn estimate(row_factors: vec4f, column_moments: vec4f) -> vec4f {
    return select(row_factors, min(row_factors * column_moments, vec4(HUGE)), FACTORED);
}

fn estimates(chunk: Chunk, quad: Quad) -> vec4f {
    let first = first_element(chunk, quad);
    let row = first / pool.columns;
    let column = first - row * pool.columns;
    let matrix = row / pool.rows;
    if QUADS_IN_ROWS {
        let factor = vec4(bitcast<f32>(pool_word(pool.row_factors + row)));
        return estimate(factor, bitcast<vec4f>(pool_quad(pool.column_moments + matrix * pool.columns + column)));
    }
    let along = column + min(vec4(0u, 1u, 2u, 3u), vec4(quad.len - 1u));
    let down = laps(along, pool.columns);
    let across = laps(row - matrix * pool.rows + down, pool.rows);
    let at = pool.column_moments + (matrix + across - down) * pool.columns + along;
    return estimate(pool_values(pool.row_factors + row + down), pool_values(at));
}

fn load_SLOT(chunk: Chunk, quad: Quad) -> vec4u {
    if is_pooled() {
        return bitcast<vec4u>(estimates(chunk, quad));
    }
    return load_unpooled(chunk, quad);
}

fn store_SLOT(chunk: Chunk, quad: Quad, words: vec4u) {
    if !is_pooled() {
        store_unpooled(chunk, quad, words);
    }
}

fn widen_SLOT(words: vec4u) -> vec4u {
    return select(widen_unpooled(words), words, is_pooled());
}

fn narrow_SLOT(values: vec4f, noise: vec4u, stochastic: bool) -> vec4u {
    return narrow_unpooled(values, noise, stochastic);
}

fn merge_SLOT(old: vec4u, fresh: vec4u, chosen: vec4<bool>) -> vec4u {
    return merge_unpooled(old, fresh, chosen);
}
