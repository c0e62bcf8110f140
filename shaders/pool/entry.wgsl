// Where a tensor's pool is. src/rules/pool.rs explains pools, and src/gpu/pool.rs writes this.

struct Pool {
    // The shape of each matrix. A tensor without a pool has no columns.
    columns: u32,
    rows: u32,
    // How many partial sums a row has, and how many a column.
    row_parts: u32,
    column_parts: u32,
    // The rest are places in the pool's buffer, in words. A row's factor is its moment, which in a
    // factored pool has been divided by the mean of its matrix.
    row_factors: u32,
    column_moments: u32,
    row_sums: u32,
    column_sums: u32,
}

fn read_pool(chunk: Chunk) -> Pool {
    let a = plan[chunk.extras];
    let b = plan[chunk.extras + 1u];
    return Pool(a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w);
}
