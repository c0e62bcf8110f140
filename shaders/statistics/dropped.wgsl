// An update without statistics. Compilers drop the arithmetic that feeds these.

fn note_squares(squares: vec3f) {}
fn report_squares(chunk: Chunk, thread: u32) {}
