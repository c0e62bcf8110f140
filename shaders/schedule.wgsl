// The factor on every learning rate. Twin: src/schedule.rs.

struct Schedule {
    warmup_steps: u32,
    decay: u32,
    decay_steps: u32,
    // The end factor, or ln(gamma).
    value: f32,
}

const LINEAR = 1u;
const COSINE = 2u;
const EXPONENTIAL = 3u;

// WGSL lets `sin` be off by 2^-11, so this sums its series, good to f32 on [0, pi/2].
fn precise_sin(x: f32) -> f32 {
    var sum = 1.0;
    for (var n = 12.0; n > 0.0; n -= 2.0) {
        sum = 1.0 - sum * x * x / (n * (n + 1.0));
    }
    return x * sum;
}

fn schedule_factor(schedule: Schedule, applied_steps: u32) -> f32 {
    if applied_steps < schedule.warmup_steps {
        return f32(applied_steps + 1u) / f32(schedule.warmup_steps);
    }
    let done = applied_steps - schedule.warmup_steps;
    let left = f32(schedule.decay_steps - min(done, schedule.decay_steps)) / f32(max(schedule.decay_steps, 1u));
    switch schedule.decay {
        case LINEAR: {
            return mix(schedule.value, 1.0, left);
        }
        case COSINE: {
            let root = precise_sin(left * 1.5707963267948966);
            return mix(schedule.value, 1.0, root * root);
        }
        case EXPONENTIAL: {
            return exp(max(f32(done) * schedule.value, -87.0));
        }
        default: {
            return 1.0;
        }
    }
}
