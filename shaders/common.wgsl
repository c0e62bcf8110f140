// Maths that rules and kernels share. Twin: src/math/number.rs.

// Under the largest f32, so that a compiler which assumes no infinities keeps the clamp.
const HUGE = 3.38e38;
const SQUARABLE = 1e18;
const SIGN = 0x80000000u;
const EXPONENT = 0x7f800000u;
const MAX_COUNT = 0xffffffffu;

// The rule's arrays in the order of its declaration. Some compilers put a WGSL array in memory, so
// this is a struct.
struct State {
    slot_0: vec4f,
    slot_1: vec4f,
    slot_2: vec4f,
}

// Four neighbouring elements.
struct Lanes {
    weight: vec4f,
    state: State,
}

fn workgroup_index(id: vec3u, grid: vec3u) -> u32 {
    return id.y * grid.x + id.x;
}

// `x + a * factor`. A compiler may regroup a sum of products, but it leaves `fma` as it is written.
fn add_scaled(x: vec4f, a: vec4f, factor: f32) -> vec4f {
    return fma(a, vec4(factor), x);
}

// Takes the new value's share, 1 - beta, which keeps its precision in f32 where beta does not.
fn blend(old: vec4f, fresh: vec4f, share: f32) -> vec4f {
    return add_scaled(add_scaled(old, old, -share), fresh, share);
}

// Divides by 2^shift, and gives zero where the result would be subnormal. It works on the bits,
// because compilers merge a float factor with its neighbours, and the merged one may underflow.
fn shift_down(x: vec4f, shift: u32) -> vec4f {
    let bits = bitcast<vec4u>(x);
    let fits = (bits & vec4(EXPONENT)) > vec4(shift << 23u);
    return bitcast<vec4f>(select(vec4(0u), bits - (shift << 23u), fits));
}

// On the bits, because drivers may assume that floats are finite.
fn is_finite(bits: vec4u) -> vec4<bool> {
    return (bits & vec4(EXPONENT)) != vec4(EXPONENT);
}

// Whether `x` is from zero to below `limit`. On the bits, so that an infinity or a NaN fails.
fn is_below(x: f32, limit: f32) -> bool {
    return bitcast<u32>(x) < bitcast<u32>(limit);
}

fn largest_magnitude(x: vec4f) -> f32 {
    return max(max(abs(x.x), abs(x.y)), max(abs(x.z), abs(x.w)));
}

fn count_lanes(lanes: vec4<bool>) -> u32 {
    return dot(vec4u(lanes), vec4(1u));
}

fn saturating_add(a: u32, b: u32) -> u32 {
    return a + min(b, MAX_COUNT - a);
}
