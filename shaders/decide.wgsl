// Decides for all tensors, in one workgroup. Twin: src/step/status.rs.

@group(0) @binding(2) var<storage, read> partials: array<Totals>;
// The copy of the loss scale that backward passes read.
@group(0) @binding(6) var<storage, read_write> published_scale: f32;

const MIN_LOSS_SCALE = 1e-12;
const MAX_LOSS_SCALE = 1e24;

fn adjust_loss_scale(scale: f32, skip: bool) {
    let good_steps = saturating_add(control.status.good_steps, 1u);
    let changes = skip || good_steps >= settings.growth_interval;
    let factor = select(settings.growth_factor, settings.backoff_factor, skip);
    control.status.loss_scale = select(scale, clamp(scale * factor, MIN_LOSS_SCALE, MAX_LOSS_SCALE), changes);
    published_scale = control.status.loss_scale;
    control.status.good_steps = select(good_steps, 0u, changes);
}

// A number with more range than an f32: fraction * 2^exponent, with a fraction near 1. Products
// of these can neither overflow nor underflow, in whichever order a compiler multiplies.
struct Split {
    fraction: f32,
    exponent: i32,
}

// For a number that is not negative.
fn split(x: f32) -> Split {
    let bits = bitcast<u32>(x);
    let fraction = bitcast<f32>((bits & ~EXPONENT) | bitcast<u32>(1.0));
    return Split(select(fraction, 0.0, (bits & EXPONENT) == 0u), i32(bits >> 23u) - 127);
}

// Stops near 2^-120 and 2^120.
fn join(x: Split) -> f32 {
    return x.fraction * bitcast<f32>(u32(clamp(x.exponent, -120, 120) + 127) << 23u);
}

fn times(a: Split, b: Split) -> Split {
    return Split(a.fraction * b.fraction, a.exponent + b.exponent);
}

fn over(a: Split, b: Split) -> Split {
    return Split(a.fraction / b.fraction, a.exponent - b.exponent);
}

// The norm of the gradients as they are stored.
fn stored_norm(totals: Totals, loss_scale: f32) -> Split {
    let shrunk = totals.shrunk_squares > 0.0;
    let all_shrunk = totals.shrunk_squares + shift_down(vec4(totals.squares), 2u * SHRINK).x;
    let shift = measuring_shift(loss_scale) + select(0u, SHRINK, shrunk);
    return times(split(sqrt(select(totals.squares, all_shrunk, shrunk))), Split(1.0, i32(shift)));
}

fn scale_gradients(loss_scale: f32, totals: Totals) {
    var scale = split(settings.grad_scale / loss_scale);
    let norm = times(stored_norm(totals, loss_scale), scale);
    if MEASURED && settings.max_grad_norm > 0.0 {
        // PyTorch adds 1e-6, which changes no digit of a large norm.
        var divisor = norm;
        if norm.exponent < 64 || norm.fraction == 0.0 {
            divisor = split(join(norm) + 1e-6);
        }
        let clip = over(split(settings.max_grad_norm), divisor);
        if join(clip) < 1.0 {
            scale = times(scale, clip);
        }
    }
    let shift = select(0, 100, scale.exponent < -100);
    control.status.norm_fraction = norm.fraction;
    control.status.norm_exponent = norm.exponent;
    control.status.grad_shift = u32(shift);
    control.status.grad_scale = join(Split(scale.fraction, scale.exponent + shift));
    control.status.grad_limit = settings.grad_limit;
}

// Zero past the last one.
fn partial(index: u32) -> Totals {
    if index < settings.partials {
        return partials[index];
    }
    return Totals();
}

@compute @workgroup_size(THREADS)
fn decide(@builtin(local_invocation_index) thread: u32) {
    var totals = Totals();
    if MEASURED {
        // Four loads are in flight together, since the whole device waits for this workgroup.
        for (var i = thread; i < settings.partials; i += 4u * THREADS) {
            let a = partial(i);
            let b = partial(i + THREADS);
            let c = partial(i + 2u * THREADS);
            let d = partial(i + 3u * THREADS);
            totals = add_totals(totals, add_totals(add_totals(a, b), add_totals(c, d)));
        }
        totals = workgroup_totals(totals, thread);
        if thread != 0u {
            return;
        }
    }
    let skip = totals.non_finite != 0u;
    let loss_scale = control.status.loss_scale;
    let applied_steps = control.status.applied_steps;
    let lr_factor = settings.lr_scale * schedule_factor(control.status.schedule_steps);
    let last_non_finite = atomicExchange(&control.status.non_finite, totals.non_finite);
    control.status.earlier_non_finite = saturating_add(control.status.earlier_non_finite, last_non_finite);
    control.status.outcome = select(select(UNCHECKED, CHECKED, MEASURED), SKIPPED, skip);
    control.status.lr_factor = lr_factor;
    control.status.lr = lr_factor * settings.lr;
    control.status.max_grad_norm = settings.max_grad_norm;
    control.status.statistics = settings.statistics;
    control.status.average_share = settings.average_share;
    control.status.applied_steps = saturating_add(applied_steps, u32(!skip));
    control.status.schedule_steps = saturating_add(control.status.schedule_steps, u32(!skip));
    scale_gradients(loss_scale, totals);
    if MEASURED {
        control.status.skipped_steps = saturating_add(control.status.skipped_steps, u32(skip));
    }
    if DYNAMIC_SCALE {
        adjust_loss_scale(loss_scale, skip);
    }
}
