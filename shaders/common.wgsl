// Maths that rules and kernels share. Twin: src/rules/math.rs.

// Under the largest f32, so that a compiler which assumes no infinities keeps the clamp.
const HUGE = 3.38e38;
const SQUARABLE = 1e18;
const SIGN = 0x80000000u;
const MAX_COUNT = 0xffffffffu;

// Four neighbouring elements: the weight and up to three arrays of state.
struct Values {
    weight: vec4f,
    first: vec4f,
    second: vec4f,
    third: vec4f,
}

fn within(x: vec4f, limit: f32) -> vec4f {
    return clamp(x, vec4(-limit), vec4(limit));
}

// Takes the new value's share, 1 - beta, which keeps its precision in f32 where beta does not.
fn blend(old: vec4f, fresh: vec4f, share: f32) -> vec4f {
    return (old - share * old) + share * fresh;
}

// Zero where the divisor is zero.
fn ratio(x: vec4f, divisor: vec4f) -> vec4f {
    let usable = divisor > vec4(0.0);
    return select(vec4(0.0), x / select(vec4(1.0), divisor, usable), usable);
}

// On the bits, because drivers may assume that floats are finite.
fn is_finite(bits: vec4u) -> vec4<bool> {
    return (bits & vec4(0x7f800000u)) != vec4(0x7f800000u);
}

fn count_lanes(lanes: vec4<bool>) -> u32 {
    return dot(vec4u(lanes), vec4(1u));
}

fn saturating_add(a: u32, b: u32) -> u32 {
    return a + min(b, MAX_COUNT - a);
}

fn split_halves(words: vec2u) -> vec4u {
    return (words.xxyy >> vec4(0u, 16u, 0u, 16u)) & vec4(0xffffu);
}

fn join_halves(lanes: vec4u) -> vec2u {
    return lanes.xz | (lanes.yw << vec2(16u));
}
