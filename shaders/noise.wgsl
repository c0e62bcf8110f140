// Noise for stochastic rounding. Twin: src/math/noise.rs.

fn mix_bits(input: u32) -> u32 {
    var x = (input ^ (input >> 16u)) * 0x85ebca6bu;
    x = (x ^ (x >> 13u)) * 0xc2b2ae35u;
    return x ^ (x >> 16u);
}

fn noise_key(seed: u32, name_hash: u32, count: u32) -> u32 {
    return mix_bits(mix_bits(mix_bits(seed) ^ name_hash) + count);
}

const CURVE = 0x9e3779b9u;
// Twice that, wrapped to 32 bits.
const TWO_CURVES = 0x3c6ef372u;

// The noise of `element` and the three after it. It is a parabola in the element's position, as the
// twin explains, so the neighbours follow by additions, which cost less than multiplications.
fn quad_noise(key: u32, element: u32) -> vec4u {
    let curved = element * CURVE;
    let factor = curved + mix_bits(key);
    let first = factor * element + key;
    let rise = factor + curved + CURVE;
    let second = first + rise;
    let third = second + rise + TWO_CURVES;
    return vec4(first, second, third, third + rise + TWO_CURVES + TWO_CURVES);
}

// Two uniform 16-bit draws.
fn upper_noise(noise: vec4u) -> vec4u {
    return noise >> vec4(16u);
}

fn lower_noise(noise: vec4u) -> vec4u {
    return (noise ^ upper_noise(noise)) & vec4(0xffffu);
}
