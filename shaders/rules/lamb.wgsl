struct Options {
    share1: f32,
    share2: f32,
    weight_decay: f32,
    eps: f32,
    log_beta1: f32,
    log_beta2: f32,
}

struct Scalars {
    rate: f32,
    decay: f32,
    gain: f32,
    eps: f32,
}

fn prepare_rule(options: Options, tick: Tick) -> Scalars {
    let root2 = sqrt(correction(tick, options.log_beta2));
    return Scalars(tick.lr, 0.0, root2 / correction(tick, options.log_beta1), options.eps * root2);
}

fn rate_factor(options: Options, weights: f32, direction: f32) -> f32 {
    let usable = weights > 0.0 && direction > 0.0;
    return select(1.0, weights / select(1.0, direction, usable), usable);
}

fn apply_rule(options: Options, step: Scalars, column: vec4f, raw_grad: vec4f, old: Values) -> Values {
    var x = old;
    let grad = within(raw_grad, SQUARABLE);
    x.exp_avg = blend(x.exp_avg, grad, options.share1);
    x.exp_avg_sq = blend(x.exp_avg_sq, grad * grad, options.share2);
    let scaled = ratio(x.exp_avg * step.gain, sqrt(x.exp_avg_sq) + step.eps);
    let direction = within(add_scaled(scaled, x.weight, options.weight_decay), HUGE);
    x.weight = step_along(step.rate, step.decay, column, direction, x.weight);
    return x;
}
