// 8-bit state in blocks of 32 that share one word of scales. Twin: src/formats/int8.rs.
// docs/checkpoints.md specifies the coding.
//
// SIGNED_DIGITS is the number of mantissa bits in the code of a signed value. Without guards, the
// peaks must be below SQUARABLE.

const ROOT_SHIFT = 19u;
const SIGNED_SHIFT = 23u - SIGNED_DIGITS;
const ONE_BITS = 0x3f800000u;
// One less than the number that code 127 stands for.
const SIGNED_TOP = f32(((2u << SIGNED_DIGITS) - 1u) << ((127u >> SIGNED_DIGITS) - SIGNED_DIGITS)) - 1.0;
const MIN_PEAK = 0x1p-100f;
const MAX_PEAK = 0x1p126f;
const MAX_RATIO = 0x1p60f;
const MAX_ROOT = 0x1p63f;

// What a block's codes are relative to: the bits of its signed peak and of its largest root, each
// rounded up to the digits that are stored.
fn int8_tops(peaks: vec2f, holds_ratio: bool) -> vec2u {
    var limited = max(peaks, vec2(MIN_PEAK));
    if guarded {
        limited = min(limited, vec2(select(MAX_PEAK, MAX_RATIO, holds_ratio), MAX_ROOT));
    }
    let dropped = vec2(0x7ffu, 0x7ffffu);
    return (bitcast<vec2u>(limited) + dropped) & ~dropped;
}

fn int8_pack(tops: vec2u) -> u32 {
    return (tops.y << 1u) | (tops.x >> 11u);
}

fn int8_unpack(scales: u32) -> vec2u {
    return vec2((scales & 0xfffffu) << 11u, (scales >> 20u) << ROOT_SHIFT);
}

// The bits of the root that code 0 would stand for.
fn int8_bottom(tops: vec2u) -> u32 {
    return tops.y - (255u << ROOT_SHIFT);
}

fn split_bytes(word: u32) -> vec4u {
    return (vec4(word) >> vec4(0u, 8u, 16u, 24u)) & vec4(0xffu);
}

// Packs the top byte of each lane. Whole bytes move in one instruction on most GPUs.
fn gather_bytes(lanes: vec4u) -> u32 {
    return (lanes.x >> 24u) | ((lanes.y >> 16u) & 0xff00u) | ((lanes.z >> 8u) & 0xff0000u) | (lanes.w & 0xff000000u);
}

fn int8_encode_signed(x: vec4f, gain: f32, noise: vec4u) -> u32 {
    // An inexact gain takes the peak up to six units in the last place past the top level. The
    // noise stops eight short of the next code, so only a value beyond the peak needs a limit.
    var level = fma(abs(x), vec4(gain), vec4(1.0));
    if guarded {
        level = min(level, vec4(SIGNED_TOP + 1.0));
    }
    let codes = ((bitcast<vec4u>(level) - ONE_BITS) << vec4(24u - SIGNED_SHIFT)) + (noise << vec4(8u));
    return gather_bytes(codes | (bitcast<vec4u>(x) & vec4(SIGN)));
}

fn int8_decode_signed(word: u32, tops: vec2u) -> vec4f {
    let level = bitcast<vec4f>((split_bytes(word & 0x7f7f7f7fu) << vec4(SIGNED_SHIFT)) + ONE_BITS);
    let magnitude = (level - 1.0) * (bitcast<f32>(tops.x) * (1.0 / SIGNED_TOP));
    return bitcast<vec4f>(bitcast<vec4u>(magnitude) | ((vec4(word) << vec4(24u, 16u, 8u, 0u)) & vec4(SIGN)));
}

fn int8_encode_root(root: vec4f, tops: vec2u, noise: vec4u) -> u32 {
    let bits = bitcast<vec4u>(root);
    let level = vec4i(bits + (noise << vec4(ROOT_SHIFT - 16u)) - int8_bottom(tops));
    // A zero root is below every bottom, so only the floor decides whether it gets code 0.
    var codes = vec4u(max(level, vec4i(min(bits, vec4(1u << ROOT_SHIFT)))));
    if guarded {
        codes = min(codes, vec4(255u << ROOT_SHIFT));
    }
    return gather_bytes(codes << vec4(24u - ROOT_SHIFT));
}

fn int8_decode_root(word: u32, tops: vec2u) -> vec4f {
    let codes = split_bytes(word);
    return bitcast<vec4f>(select((codes << vec4(ROOT_SHIFT)) + int8_bottom(tops), vec4(0u), codes == vec4(0u)));
}
