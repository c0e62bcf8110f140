// Every format maps stored lanes to and from the bits of an f32. This one has nothing to do.

fn f32_widen(lanes: vec4u) -> vec4u {
    return lanes;
}

fn f32_narrow(bits: vec4u, noise: vec4u, stochastic: bool) -> vec4u {
    return bits;
}
