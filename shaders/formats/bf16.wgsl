// bfloat16: the upper half of an f32. Twin: src/formats/bf16.rs.

const BF16_MAX = 0x7f7f0000u;

fn bf16_widen(words: vec4u) -> vec4u {
    return spread_halves(words);
}

// Without guards, the values must be at most BF16_MAX, as state and guarded weights are.
fn bf16_narrow(values: vec4f, noise: vec4u, stochastic: bool) -> vec4u {
    var bits = bitcast<vec4u>(values);
    if guarded {
        bits = min(bits & vec4(~SIGN), vec4(BF16_MAX)) | (bits & vec4(SIGN));
    }
    let to_even = 0x7fffu + ((bits >> vec4(16u)) & vec4(1u));
    return gather_halves(bits + select(to_even, noise, stochastic));
}

fn bf16_merge(old: vec4u, fresh: vec4u, chosen: vec4<bool>) -> vec4u {
    return merge_halves(old, fresh, chosen);
}
