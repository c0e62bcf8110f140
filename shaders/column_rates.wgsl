// Each element's factor on the rate, from the plan.

fn column_rates(chunk: Chunk, quad: Quad) -> vec4f {
    if !COLUMN_RATES || SURVEYS {
        return vec4(1.0);
    }
    let at = chunk.column_rates + elements(chunk, quad) % ROW_LEN;
    return bitcast<vec4f>(vec4(plan_word(at.x), plan_word(at.y), plan_word(at.z), plan_word(at.w)));
}
