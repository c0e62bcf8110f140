// 8-bit state in blocks of 32 that share one word of scales. Twin: src/formats/int8.rs,
// which explains the coding.

const ONE_CODE = 0x7f0u;
const SIGNED_TOP = 247.0;
const MIN_PEAK = 0x1p-100f;
const MAX_PEAK = 0x1p126f;
const MAX_RATIO = 0x1p60f;
const MAX_ROOT = 0x1p63f;

fn int8_scales(first_peak: f32, root_peak: f32, holds_ratio: bool) -> u32 {
    let peak = clamp(first_peak, MIN_PEAK, select(MAX_PEAK, MAX_RATIO, holds_ratio));
    let top = (bitcast<u32>(clamp(root_peak, MIN_PEAK, MAX_ROOT)) + 0x7ffffu) >> 19u;
    return (top << 20u) | ((bitcast<u32>(peak) + 0x7ffu) >> 11u);
}

fn int8_peak(scales: u32) -> f32 {
    return bitcast<f32>((scales & 0xfffffu) << 11u);
}

fn int8_encode_signed(x: vec4f, gain: f32, noise: vec4u) -> vec4u {
    let level = min(abs(x) * gain, vec4(SIGNED_TOP)) + 1.0;
    let code = ((bitcast<vec4u>(level) + (noise << vec4(3u))) >> vec4(19u)) - ONE_CODE;
    return code | ((bitcast<vec4u>(x) >> vec4(24u)) & vec4(0x80u));
}

fn int8_decode_signed(codes: vec4u, scales: u32) -> vec4f {
    let level = bitcast<vec4f>(((codes & vec4(0x7fu)) + ONE_CODE) << vec4(19u));
    let magnitude = (level - 1.0) * (int8_peak(scales) * (1.0 / SIGNED_TOP));
    return bitcast<vec4f>(bitcast<vec4u>(magnitude) | ((codes & vec4(0x80u)) << vec4(24u)));
}

fn int8_encode_root(root: vec4f, scales: u32, noise: vec4u) -> vec4u {
    let level = (bitcast<vec4u>(root) + (noise << vec4(3u))) >> vec4(19u);
    let code = clamp(vec4i(level) + (255 - i32(scales >> 20u)), vec4(1), vec4(255));
    return select(vec4u(code), vec4(0u), root == vec4(0.0));
}

fn int8_decode_root(codes: vec4u, scales: u32) -> vec4f {
    let bits = (codes + (scales >> 20u) - 255u) << vec4(19u);
    return bitcast<vec4f>(select(bits, vec4(0u), codes == vec4(0u)));
}
