// Every format maps a quad's stored words to and from the bits of four f32s. This one has nothing
// to convert.

fn f32_widen(words: vec4u) -> vec4u {
    return words;
}

fn f32_narrow(values: vec4f, noise: vec4u, stochastic: bool) -> vec4u {
    return bitcast<vec4u>(values);
}

// The words that hold `fresh` in the chosen lanes, and `old` in the others.
fn f32_merge(old: vec4u, fresh: vec4u, chosen: vec4<bool>) -> vec4u {
    return select(old, fresh, chosen);
}
