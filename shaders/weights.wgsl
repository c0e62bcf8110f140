// Weights as the rules see them, and their moving average. Twin: src/formats/weights.rs.

// The master copy counts only while it rounds to the 16-bit weight. So it needs no
// initialising, and a weight that the caller overwrites is not lost.
fn full_weights(stored: vec4u, master: vec4u) -> vec4u {
    let weight = widen_weights(stored);
    if !MASTER {
        return weight;
    }
    let rounded = widen_weights(narrow_weights(bitcast<vec4f>(master), vec4(0u), false));
    return select(weight, master, rounded == weight);
}

// `old + change`, rounded up or down at random. With a decay near 1 the change is less than half a
// unit in the last place, and rounding to nearest would drop it in every step.
fn add_unbiased(old: vec4f, change: vec4f, noise: vec4u) -> vec4f {
    let exponent = bitcast<vec4u>(max(max(abs(old), abs(change)), vec4(0x1p-100f))) & vec4(EXPONENT);
    let last_place = bitcast<vec4f>(exponent - (23u << 23u));
    let inverse = bitcast<vec4f>((277u << 23u) - exponent);
    let draw = bitcast<vec4f>((noise >> vec4(9u)) | vec4(bitcast<u32>(1.0))) - 1.0;
    let places = change * inverse;
    let below = floor(places);
    return fma(below + select(vec4(0.0), vec4(1.0), places - below > draw), last_place, old);
}

// All-zero bits mark an element that has no average yet; a true zero is stored as -0.
fn next_average(stored: vec4u, weight: vec4f, share: f32, noise: vec4u) -> vec4u {
    let old = bitcast<vec4f>(stored);
    let moved = within(add_unbiased(old, share * within(weight - old, HUGE), noise), HUGE);
    let bits = bitcast<vec4u>(select(moved, weight, stored == vec4(0u)));
    return select(bits, vec4(SIGN), bits == vec4(0u));
}
