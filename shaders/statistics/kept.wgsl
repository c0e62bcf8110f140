// An update that keeps statistics. Each chunk leaves its sums in the plan's buffer for `tally`.

var<private> own_squares = vec3(0.0);

// Counts a quad that has been stored.
fn note_squares(squares: vec3f) {
    own_squares += squares;
}

fn report_squares(chunk: Chunk, thread: u32) {
    let squares = workgroup_totals(own_squares, thread);
    if thread == 0u {
        plan[chunk.partial] = bitcast<vec4u>(vec4(squares, 0.0));
    }
}
