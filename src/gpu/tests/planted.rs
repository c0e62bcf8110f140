//! `verify` notices faults that are planted in the shaders.

use crate::gpu::device::Gpu;
use crate::validate::verify::checks;

/// Text in a shader, what replaces it, and part of the name of a check that must then fail. Trying
/// every check would find that one too, only later.
const FAULTS: [(&str, &str, &str); 43] = [
    // The rules and the numbers of a step.
    ("options.eps * root2", "options.eps", "adam(eps"),
    ("max(x.max_exp_avg_sq, square)", "square", "amsgrad"),
    ("decayed(segment.parameter, done)", "decayed(segment.parameter, done + 1.0)", "exponential"),
    ("first_step <= step", "first_step < step", "segments"),
    ("sqrt(distances.y)", "sqrt(distances.x)", "segments"),
    ("within % scale, scale)", "0u, scale)", "stretched restarts"),
    ("min(within / cycle_steps, last_cycle)", "within / cycle_steps", "+restarts"),
    // The norm.
    ("shift_down(vec4(totals.squares), 2u * SHRINK).x", "0.0", "mixed"),
    ("add_totals(c, d)", "c", "1100"),
    ("i += 4u * THREADS", "i += 0x10000000u", "1100"),
    ("numbers.grad_shift == 0u", "true", "mixed"),
    (
        "let unit = bitcast<f32>((127u - shift) << 23u);",
        "let unit = bitcast<f32>((127u - min(shift, 64u)) << 23u);",
        "loss scale 1e24",
    ),
    (
        "gather_totals(thread, GATHERERS, THREADS)",
        "gather_totals(thread, GATHERERS, THREADS - 1u)",
        "256x4",
    ),
    // Reductions.
    ("* tensor.inverse_root", "", "adafactor"),
    ("dot(direction, direction)", "dot(direction.xyz, direction.xyz)", "lamb"),
    ("(matrix + across - down)", "(matrix - down)", "adafactor"),
    ("bitcast<f32>(state_buffer_0[at] & ~SIGN) + ", "", "small bindings"),
    ("} else if visited {", "} else if member == 0u && end != 0u {", "row_moments"),
    // The guards.
    ("!guarded && !is_below(unguarded_size, SQUARABLE)", "false", "sgd"),
    ("return clamp(x, vec4(-limit), vec4(limit));", "return x;", "adam +huge"),
    // The ends of tensors, and narrow formats.
    ("(chunk.len + 3u) / 4u", "chunk.len / 4u", "adamw bf16/bf16/bf16"),
    ("(chunk.len + 31u) / 32u", "chunk.len / 32u", "adamw bf16/bf16/int8"),
    (
        "return Quad(index, min(",
        "return Quad(index, u32(index != 5120u) * min(",
        "adamw bf16/bf16/bf16",
    ),
    ("if !present || (!guarded && peak.x >= SIGN)", "if !present", "adamw bf16/bf16/int8"),
    ("select(to_even, noise, stochastic));", "to_even);", "adamw bf16/bf16/bf16"),
    // Bindings.
    ("if quad.len > 3u {", "if quad.len > 2u {", "unaligned"),
    ("words = merge_grads(load_grads(chunk, quad), words, lanes_inside(quad));", "", "one buffer"),
    ("d.w & 0xffffu", "d.w & 0xfffeu", "separate buffers"),
    ("/ ROW_LEN - chunk.start / ROW_LEN", "/ ROW_LEN", "small bindings"),
    ("id.y * grid.x + id.x", "id.x", "8x1"),
    ("+ column - job.source_start", "+ column", "resized"),
    // Statistics, swaps and changes of format.
    ("i < count; i += THREADS", "i + 1u < count; i += THREADS", "statistics"),
    ("select(vec4(0.0), x.weight, moves)", "x.weight", "statistics"),
    (
        "narrow_weights(values, vec4(0u), false)",
        "narrow_weights(values, vec4(0u), true)",
        "f16+master",
    ),
    ("add_scaled(weight, gap, share)", "weight", "schedule_free_adamw"),
    ("job.takes_second != 0u", "false", "changed"),
    (" * tensor.lr_scale", "", "changed"),
    // Muon.
    ("in_row & vec4(at / job.row < job.rows)", "in_row", "muon"),
    ("if product.depth_start != 0u {", "if false {", "muon"),
    (
        "store_block(matrix, column, row, transposed(block));",
        "store_block(matrix, column, row, block);",
        "muon",
    ),
    ("return matrix.x + at", "return at", "muon +clip +separate buffers"),
    // What goes on while a tensor rests.
    (
        "keep_up(chunk, thread, read_numbers(chunk), rounds_inside(chunk, thread));",
        "",
        "sgd(dampening, momentum, weight_decay) +training",
    ),
    (
        "rounds_inside(chunk, thread) & ~live",
        "0u",
        "sgd(dampening, momentum, weight_decay) +training",
    ),
];

#[test]
fn verify_catches_each_planted_fault() {
    let device = super::gpu();
    for (right, wrong, name) in FAULTS {
        let gpu = Gpu::from_device(&device.device, &device.queue).unwrap();
        gpu.pipelines.planted.set((right, wrong)).unwrap();
        let mut suspects = checks().into_iter().filter(|check| check.name().contains(name));
        let caught = suspects.any(|check| !check.run_on(&gpu).unwrap().passed());
        assert!(caught, "no check named {name:?} noticed {wrong:?} in place of {right:?}");
    }
}
