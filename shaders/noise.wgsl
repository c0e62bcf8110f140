// Noise for stochastic rounding. Twin: src/formats/noise.rs.

fn mix_bits(input: u32) -> u32 {
    var x = (input ^ (input >> 16u)) * 0x85ebca6bu;
    x = (x ^ (x >> 13u)) * 0xc2b2ae35u;
    return x ^ (x >> 16u);
}

fn noise_key(seed: u32, name_hash: u32, count: u32) -> u32 {
    return mix_bits(mix_bits(mix_bits(seed) ^ name_hash) + count);
}

// A bijection of the key, which is well mixed, so one cheap round leaves each element unbiased.
fn element_noise(key: u32, element: vec4u) -> vec4u {
    let x = key + element * 0x9e3779b9u;
    return (x ^ (x >> vec4(15u))) * 0x85ebca6bu;
}

// Three uniform 16-bit draws whose leading bytes do not overlap.
fn weight_noise(noise: vec4u) -> vec4u {
    return noise >> vec4(16u);
}

fn first_noise(noise: vec4u) -> vec4u {
    return noise & vec4(0xffffu);
}

fn second_noise(noise: vec4u) -> vec4u {
    return (noise >> vec4(8u)) & vec4(0xffffu);
}
