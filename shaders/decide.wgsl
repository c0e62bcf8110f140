// Decides for all tensors, in one workgroup. Twin: src/control.rs.

@group(0) @binding(2) var<storage, read> partials: array<Totals>;

const MIN_LOSS_SCALE = 1e-12;
const MAX_LOSS_SCALE = 1e24;

fn adjust_loss_scale(scale: f32, skip: bool) {
    let good_steps = saturating_add(control.status.good_steps, 1u);
    let changes = skip || good_steps >= settings.growth_interval;
    let factor = select(settings.growth_factor, settings.backoff_factor, skip);
    control.status.loss_scale = select(scale, clamp(scale * factor, MIN_LOSS_SCALE, MAX_LOSS_SCALE), changes);
    control.status.good_steps = select(good_steps, 0u, changes);
}

fn scale_gradients(loss_scale: f32, totals: Totals) {
    let unscale = settings.grad_scale / loss_scale;
    let shrunk = totals.shrunk_squares > 0.0;
    let root = sqrt(select(totals.squares, totals.shrunk_squares + ldexp(totals.squares * SHRINK, -86), shrunk));
    var prescale = 1.0;
    var scale = unscale;
    if MEASURED && settings.max_grad_norm > 0.0 {
        prescale = select(1.0, 0x1p-32f, shrunk);
        let norm = select(root, root * 0x1p54f, shrunk) + 1e-6 * prescale / unscale;
        scale = min(unscale / prescale, settings.max_grad_norm / norm);
    }
    control.status.norm_root = root;
    control.status.norm_unit = select(1.0, 1.0 / SHRINK, shrunk);
    control.status.unscale = unscale;
    control.status.grad_prescale = prescale;
    control.status.grad_scale = scale;
    control.status.grad_limit = settings.grad_limit;
}

@compute @workgroup_size(THREADS)
fn decide(@builtin(local_invocation_index) thread: u32) {
    var totals = Totals();
    if MEASURED {
        for (var i = thread; i < settings.partials; i += THREADS) {
            totals = add_totals(totals, partials[i]);
        }
        totals = workgroup_totals(totals, thread);
        if thread != 0u {
            return;
        }
    }
    let skip = totals.non_finite != 0u;
    let loss_scale = control.status.loss_scale;
    let applied_steps = control.status.applied_steps;
    let lr_factor = settings.lr_scale * schedule_factor(settings.schedule, control.status.schedule_steps);
    let last_non_finite = atomicExchange(&control.status.non_finite, totals.non_finite);
    control.status.earlier_non_finite = saturating_add(control.status.earlier_non_finite, last_non_finite);
    control.status.outcome = select(select(UNCHECKED, CHECKED, MEASURED), SKIPPED, skip);
    control.status.lr_factor = lr_factor;
    control.status.lr = lr_factor * settings.lr;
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
