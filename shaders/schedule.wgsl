// The factor on every learning rate. Twin: src/schedule.rs.

struct Schedule {
    warmup_steps: u32,
    decay: u32,
    decay_steps: u32,
    // The end factor, or ln(gamma).
    value: f32,
}

const CONSTANT = 0u;
const LINEAR = 1u;
const EXPONENTIAL = 3u;

// WGSL lets `sin` be off by 2^-11, so this sums its series, good to f32 on [0, pi/2].
fn precise_sin(x: f32) -> f32 {
    let s = -x * x;
    let tail = 1.0 / 362880 + s * (1.0 / 39916800 + s * (1.0 / 6227020800));
    return x * (1.0 + s * (1.0 / 6 + s * (1.0 / 120 + s * (1.0 / 5040 + s * tail))));
}

fn schedule_factor(schedule: Schedule, applied_steps: u32) -> f32 {
    let done = applied_steps - min(applied_steps, schedule.warmup_steps);
    let left = f32(schedule.decay_steps - min(done, schedule.decay_steps)) / f32(max(schedule.decay_steps, 1u));
    let root = precise_sin(left * 1.5707963267948966);
    var factor = 1.0;
    if applied_steps < schedule.warmup_steps {
        factor = f32(applied_steps + 1u) / f32(schedule.warmup_steps);
    } else if schedule.decay == EXPONENTIAL {
        factor = exp(max(f32(done) * schedule.value, -87.0));
    } else if schedule.decay != CONSTANT {
        factor = mix(schedule.value, 1.0, select(root * root, left, schedule.decay == LINEAR));
    }
    return factor;
}
