// The factor on every learning rate. Twins: src/model/schedule.rs and src/model/segments.rs.

struct Segment {
    // Counted from the end of `warmup_steps`, in the first cycle.
    first_step: u32,
    steps: u32,
    curve: u32,
    // The factors at its two ends.
    start: f32,
    end: f32,
    // The power, ln(gamma) or the timescale.
    parameter: f32,
    // An array in a uniform buffer needs elements of a multiple of 16 bytes.
    padding: vec2u,
}

struct Schedule {
    warmup_steps: u32,
    segment_count: u32,
    // The steps before the first cycle, and in it. A schedule without restarts has one cycle.
    cycle_start: u32,
    cycle_steps: u32,
    cycles: u32,
    stretch: u32,
    log_gamma: f32,
    padding: u32,
    segments: array<Segment, 32>,
}

// Curve 0 is constant, and 1 is linear.
const COSINE = 2u;
const SQRT = 3u;
const POLYNOMIAL = 4u;
const EXPONENTIAL = 5u;
const INVERSE_SQRT = 6u;

// WGSL lets `sin` be off by 2^-11, so this sums its series, good to f32 on [0, pi/2].
fn precise_sin(x: f32) -> f32 {
    let s = -x * x;
    let tail = 1.0 / 362880 + s * (1.0 / 39916800 + s * (1.0 / 6227020800));
    return x * (1.0 + s * (1.0 / 6 + s * (1.0 / 120 + s * (1.0 / 5040 + s * tail))));
}

// gamma^times. The floor keeps it a normal number.
fn decayed(log_gamma: f32, times: f32) -> f32 {
    return exp(max(times * log_gamma, -87.0));
}

// The factor after `whole + part / scale` of the segment's steps.
fn segment_factor(segment: Segment, whole: u32, part: u32, scale: u32) -> f32 {
    // Both distances come from integers. As one minus the other, a small one would lose its digits.
    var done = f32(segment.steps);
    var shares = vec2(1.0, 0.0);
    if whole < segment.steps {
        done = f32(whole) + f32(part) / f32(scale);
        let left = f32(segment.steps - whole - 1u) + f32(scale - part) / f32(scale);
        shares = vec2(done, left) / f32(segment.steps);
    }
    // The distance from the lower end, and from the higher one.
    let distances = select(shares.yx, shares, segment.start < segment.end);
    var height = distances.x;
    switch segment.curve {
        case COSINE: {
            let root = precise_sin(distances.x * 1.5707963267948966);
            height = root * root;
        }
        case SQRT: {
            height = distances.x / (1.0 + sqrt(distances.y));
        }
        case POLYNOMIAL: {
            // WGSL leaves a power of zero undefined.
            if distances.x > 0.0 {
                height = pow(distances.x, segment.parameter);
            }
        }
        case EXPONENTIAL: {
            height = decayed(segment.parameter, done);
        }
        case INVERSE_SQRT: {
            height = inverseSqrt(1.0 + done / segment.parameter);
        }
        default: {}
    }
    let low = min(segment.start, segment.end);
    return low + (max(segment.start, segment.end) - low) * height;
}

// The factor for the step that follows `position` others. It reads the schedule in place, because a
// copy that is indexed by a variable would go to scratch memory.
fn schedule_factor(position: u32) -> f32 {
    let warmup_steps = settings.schedule.warmup_steps;
    if position < warmup_steps {
        return f32(position + 1u) / f32(warmup_steps);
    }
    let cycle_steps = settings.schedule.cycle_steps;
    let last_cycle = settings.schedule.cycles - 1u;
    let stretch = settings.schedule.stretch;
    let before = min(position - warmup_steps, settings.schedule.cycle_start);
    var within = position - warmup_steps - before;
    var cycle = 0u;
    // How many times as long this cycle is as the first.
    var scale = 1u;
    if stretch == 1u {
        cycle = min(within / cycle_steps, last_cycle);
        within -= cycle * cycle_steps;
    }
    // Cycles at least double here, so there are no more than 32 rounds.
    while cycle < last_cycle && within / scale >= cycle_steps {
        within -= scale * cycle_steps;
        cycle += 1u;
        scale = select(scale * stretch, 0xffffffffu, scale > 0xffffffffu / stretch);
    }

    let step = before + within / scale;
    var index = 0u;
    for (var next = 1u; next < settings.schedule.segment_count; next += 1u) {
        index += u32(settings.schedule.segments[next].first_step <= step);
    }
    let segment = settings.schedule.segments[index];
    let factor = segment_factor(segment, step - segment.first_step, within % scale, scale);
    return factor * decayed(settings.schedule.log_gamma, f32(cycle));
}
