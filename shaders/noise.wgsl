// Noise for stochastic rounding. Twin: src/formats/noise.rs.

fn mix_bits(input: u32) -> u32 {
    var x = (input ^ (input >> 16u)) * 0x85ebca6bu;
    x = (x ^ (x >> 13u)) * 0xc2b2ae35u;
    return x ^ (x >> 16u);
}

fn noise_key(seed: u32, name_hash: u32, count: u32) -> u32 {
    return mix_bits(mix_bits(mix_bits(seed) ^ name_hash) + count);
}

// The twin explains why a parabola is enough.
fn element_noise(key: u32, element: vec4u) -> vec4u {
    return (element * 0x9e3779b9u + mix_bits(key)) * element + key;
}

// Two uniform 16-bit draws.
fn upper_noise(noise: vec4u) -> vec4u {
    return noise >> vec4(16u);
}

fn lower_noise(noise: vec4u) -> vec4u {
    return (noise ^ upper_noise(noise)) & vec4(0xffffu);
}
