// Everything between measuring and updating. Twin: src/control.rs.

struct Group {
    lr: f32,
    sign: f32,
    log_betas: vec2f,
    options: array<f32, 8>,
}

struct Settings {
    measured: u32,
    // Zero when off, as is growth_interval.
    max_grad_norm: f32,
    grad_limit: f32,
    grad_scale: f32,
    lr_scale: f32,
    average_share: f32,
    growth_factor: f32,
    backoff_factor: f32,
    growth_interval: u32,
    seed: u32,
    schedule: Schedule,
    groups: array<Group>,
}

struct Member {
    group: u32,
    has_grads: u32,
    name_hash: u32,
}

// The start of the plan.
struct Roster {
    partials: u32,
    tensors: u32,
    members: array<Member>,
}

@group(0) @binding(1) var<storage, read> roster: Roster;
@group(0) @binding(2) var<storage, read> partials: array<Totals>;
@group(0) @binding(3) var<storage, read> settings: Settings;

const MIN_LOSS_SCALE = 1e-12;
const MAX_LOSS_SCALE = 1e24;

fn adjust_loss_scale(skip: bool) {
    let status = &control.status;
    var scale = (*status).loss_scale;
    var good_steps = (*status).good_steps + 1u;
    if skip {
        scale *= settings.backoff_factor;
        good_steps = 0u;
    } else if good_steps >= settings.growth_interval {
        scale *= settings.growth_factor;
        good_steps = 0u;
    }
    (*status).loss_scale = clamp(scale, MIN_LOSS_SCALE, MAX_LOSS_SCALE);
    (*status).good_steps = good_steps;
}

fn scale_gradients(totals: Totals) {
    let status = &control.status;
    let unscale = settings.grad_scale / (*status).loss_scale;
    let shrunk = totals.shrunk_squares > 0.0;
    let root = sqrt(select(totals.squares, totals.shrunk_squares + ldexp(totals.squares * SHRINK, -86), shrunk));
    var prescale = 1.0;
    var scale = unscale;
    if settings.max_grad_norm > 0.0 {
        prescale = select(1.0, 0x1p-32f, shrunk);
        let norm = select(root, root * 0x1p54f, shrunk) + 1e-6 * prescale / unscale;
        scale = min(unscale / prescale, settings.max_grad_norm / norm);
    }
    (*status).norm_root = root;
    (*status).norm_unit = select(1.0, 1.0 / SHRINK, shrunk);
    (*status).unscale = unscale;
    (*status).grad_prescale = prescale;
    (*status).grad_scale = scale;
    (*status).grad_limit = settings.grad_limit;
}

// One workgroup: adds up what `measure` found and decides for all tensors.
@compute @workgroup_size(THREADS)
fn decide(@builtin(local_invocation_index) thread: u32) {
    var own = Totals();
    for (var i = thread; i < roster.partials * settings.measured; i += THREADS) {
        own = add_totals(own, partials[i]);
    }
    let totals = workgroup_totals(own, thread);
    if thread != 0u {
        return;
    }
    let status = &control.status;
    let skip = totals.non_finite != 0u;
    let last_non_finite = atomicExchange(&control.status.non_finite, totals.non_finite);
    (*status).earlier_non_finite = saturating_add((*status).earlier_non_finite, last_non_finite);
    (*status).outcome = select(select(UNCHECKED, CHECKED, settings.measured != 0u), SKIPPED, skip);
    scale_gradients(totals);
    (*status).lr_factor = settings.lr_scale * schedule_factor(settings.schedule, (*status).applied_steps);
    (*status).lr = (*status).lr_factor * settings.groups[0].lr;
    (*status).average_share = settings.average_share;
    (*status).applied_steps = saturating_add((*status).applied_steps, u32(!skip));
    (*status).skipped_steps = saturating_add((*status).skipped_steps, u32(skip));
    if settings.growth_interval != 0u {
        adjust_loss_scale(skip);
    }
}

// 1 - e^x for x <= 0. Near zero the plain form cancels, so the series takes over.
fn one_minus_exp(exponent: vec2f) -> vec2f {
    let x = max(exponent, vec2(-80.0));
    var sum = vec2(1.0);
    for (var n = 11.0; n > 1.0; n -= 1.0) {
        sum = 1.0 + sum * x / n;
    }
    return select(1.0 - exp(x), -x * sum, x > vec2(-1.0));
}

// One thread per tensor.
@compute @workgroup_size(THREADS)
fn prepare(@builtin(global_invocation_id) id: vec3u) {
    let tensor = id.x;
    if tensor >= roster.tensors {
        return;
    }
    let member = roster.members[tensor];
    let group = settings.groups[member.group];
    let applied = u32(control.status.outcome != SKIPPED);
    let applies = applied & member.has_grads;
    let count = saturating_add(control.steps[tensor].count, applies);
    control.steps[tensor] = Step(
        count,
        min(control.steps[tensor].average_age + applied, 2u),
        applies,
        noise_key(settings.seed, member.name_hash, count),
        group.lr * control.status.lr_factor,
        group.sign * control.status.grad_scale,
        one_minus_exp(f32(max(count, 1u)) * group.log_betas),
        group.options,
    );
}
