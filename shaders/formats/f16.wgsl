// IEEE half precision. Twin: src/formats/f16.rs.
//
// Written on the bits: `pack2x16float` cannot round stochastically and may flush subnormals.

const F16_REBIAS = 0x38000000u;
const F16_MIN_NORMAL = 0x38800000u;
const F16_MAX = 0x477fe000u;

fn f16_widen(words: vec4u) -> vec4u {
    let lanes = spread_halves(words);
    let as_normal = bitcast<vec4f>(((lanes >> vec4(3u)) & vec4(0x0fffe000u)) + F16_REBIAS);
    // A subnormal has no leading one, and twice the scale. Only for a subnormal is this the smaller.
    let as_subnormal = fma(as_normal, vec4(2.0), vec4(-0x1p-14f));
    let not_finite = select(vec4(0u), vec4(EXPONENT), as_normal > vec4(65504.0));
    return bitcast<vec4u>(min(as_normal, as_subnormal)) | not_finite | (lanes & vec4(SIGN));
}

fn f16_narrow(values: vec4f, noise: vec4u, stochastic: bool) -> vec4u {
    let bits = bitcast<vec4u>(values);
    let magnitude = min(bits & vec4(~SIGN), vec4(F16_MAX));
    // Adding the smallest normal number lines a subnormal's bits up with a normal one's. The
    // bits that it drops leave a mark, or a value beside a tie would round as the tie.
    let marked = (magnitude | ((magnitude & vec4(0x7ffu)) + 0x7ffu)) & vec4(~0x7ffu);
    let addend = select(marked, magnitude, stochastic);
    let subnormal = bitcast<vec4u>(bitcast<vec4f>(addend) + 0x1p-14f) - F16_MIN_NORMAL;
    let fixed = select(magnitude - F16_REBIAS, subnormal, magnitude < vec4(F16_MIN_NORMAL));
    let to_even = 0xfffu + ((fixed >> vec4(13u)) & vec4(1u));
    let rounded = (fixed + select(to_even, noise >> vec4(3u), stochastic)) << vec4(3u);
    return gather_halves(rounded | (bits & vec4(SIGN)));
}

fn f16_merge(old: vec4u, fresh: vec4u, chosen: vec4<bool>) -> vec4u {
    return merge_halves(old, fresh, chosen);
}
