// Loads weights and stores gradients four at a time, in f32, bf16 or f16. Two 16-bit values share
// a word, the first in its low half.

fn load_weights(quad: u32) -> vec4f {
    if WEIGHT_FORMAT == F32 {
        return bitcast<vec4f>(weights[quad]);
    }
    let words = weights[quad / 2u];
    let pair = select(words.xy, words.zw, quad % 2u == 1u);
    return vec4(widen(pair.x), widen(pair.y));
}

fn store_grads(quad: u32, values: vec4f) {
    if GRAD_FORMAT == F32 {
        for (var i = 0u; i < 4u; i++) {
            grads[4u * quad + i] = bitcast<u32>(values[i]);
        }
    } else {
        grads[2u * quad] = narrow(values.x) | (narrow(values.y) << 16u);
        grads[2u * quad + 1u] = narrow(values.z) | (narrow(values.w) << 16u);
    }
}

fn widen(word: u32) -> vec2f {
    if WEIGHT_FORMAT == BF16 {
        return bitcast<vec2f>(vec2(word << 16u, word & 0xffff0000u));
    }
    return unpack2x16float(word);
}

// Rounds to nearest. A value that is too large must become infinite, because that is how dynamic
// loss scaling learns of it, and `pack2x16float` does not promise so.
fn narrow(value: f32) -> u32 {
    if GRAD_FORMAT == BF16 {
        return (bitcast<u32>(value) + 0x8000u) >> 16u;
    }
    return select(0x7c00u, pack2x16float(vec2(value, 0.0)), abs(value) <= 65504.0);
}
