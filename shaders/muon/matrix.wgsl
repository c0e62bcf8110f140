// Finds a tensor's elements in its batch's scratch memory, whose rows are padded.

@group(0) @binding(3) var<storage, read_write> scratch: array<f32>;

fn scratch_places(chunk: Chunk, quad: Quad) -> vec4u {
    // The matrix's first word, its columns, and the length of a padded row.
    let matrix = plan[chunk.extras];
    let at = elements(chunk, quad);
    return matrix.x + at / matrix.y * matrix.z + at % matrix.y;
}

// The iteration's result reaches the rule in the place of column rates.
fn column_rates(chunk: Chunk, quad: Quad) -> vec4f {
    let at = scratch_places(chunk, quad);
    return vec4(scratch[at.x], scratch[at.y], scratch[at.z], scratch[at.w]);
}
