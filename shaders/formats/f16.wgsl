// IEEE half precision. Twin: src/formats/f16.rs.
//
// Written on the bits: `pack2x16float` cannot round stochastically and may flush subnormals.

const F16_REBIAS = 0x38000000u;
const F16_MIN_NORMAL = 0x38800000u;
const F16_MAX = 0x477fe000u;

fn f16_widen(lanes: vec4u) -> vec4u {
    let magnitude = lanes & vec4(0x7fffu);
    let rebias = select(vec4(F16_REBIAS), vec4(2u * F16_REBIAS), magnitude >= vec4(0x7c00u));
    let subnormal = bitcast<vec4u>(vec4f(magnitude) * 0x1p-24f);
    let bits = select((magnitude << vec4(13u)) + rebias, subnormal, magnitude < vec4(0x400u));
    // CPUs make a NaN quiet, and the twins agree on every value.
    let quiet = select(vec4(0u), vec4(0x400000u), magnitude > vec4(0x7c00u));
    return bits | quiet | ((lanes & vec4(0x8000u)) << vec4(16u));
}

fn f16_narrow(bits: vec4u, noise: vec4u, stochastic: bool) -> vec4u {
    let magnitude = min(bits & vec4(~SIGN), vec4(F16_MAX));
    // Adding the smallest normal number lines a subnormal's bits up with a normal one's. The
    // bits that it drops leave a mark, or a value beside a tie would round as the tie.
    let marked = (magnitude | ((magnitude & vec4(0x7ffu)) + 0x7ffu)) & vec4(~0x7ffu);
    let addend = select(marked, magnitude, stochastic);
    let subnormal = bitcast<vec4u>(bitcast<vec4f>(addend) + 0x1p-14f) - F16_MIN_NORMAL;
    let fixed = select(magnitude - F16_REBIAS, subnormal, magnitude < vec4(F16_MIN_NORMAL));
    let to_even = 0xfffu + ((fixed >> vec4(13u)) & vec4(1u));
    let rounded = (fixed + select(to_even, noise >> vec4(3u), stochastic)) >> vec4(13u);
    return rounded | ((bits >> vec4(16u)) & vec4(0x8000u));
}
