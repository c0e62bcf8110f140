// bfloat16: the upper half of an f32. Twin: src/formats/bf16.rs.

fn bf16_widen(lanes: vec4u) -> vec4u {
    return lanes << vec4(16u);
}

fn bf16_narrow(bits: vec4u, noise: vec4u, stochastic: bool) -> vec4u {
    let limited = min(bits & vec4(~SIGN), vec4(0x7f7f0000u)) | (bits & vec4(SIGN));
    let to_even = 0x7fffu + ((limited >> vec4(16u)) & vec4(1u));
    return (limited + select(to_even, noise, stochastic)) >> vec4(16u);
}
