struct Options {
    share1: f32,
    share2: f32,
    coupled_decay: f32,
    decoupled_decay: f32,
    eps: f32,
    log_beta1: f32,
    log_beta2: f32,
}

struct Scalars {
    rate: f32,
    adapts: f32,
    floor: f32,
    decay: f32,
}

// 1 + 1/y - coth(y). Near zero the plain form cancels, so the series takes over.
fn kept_share(y: f32) -> f32 {
    let s = min(y * y, 1.0);
    let tail = 2.0 / 93555 - s * (2.1644043e-6 - s * 2.1925948e-7);
    let series = 1.0 - y * (1.0 / 3 - s * (1.0 / 45 - s * (2.0 / 945 - s * (1.0 / 4725 - s * tail))));
    return select(1.0 / y - 2.0 / (exp(min(2.0 * y, 80.0)) - 1.0), series, y < 1.0);
}

fn prepare_rule(options: Options, tick: Tick) -> Scalars {
    let rate = tick.lr / correction(tick, options.log_beta1);
    let decay = tick.lr * options.decoupled_decay;
    let half_log = -0.5 * options.log_beta2;
    let rho = vec2(1.0 - kept_share(half_log) + tick.count * kept_share(half_log * tick.count), 2.0 / options.share2 - 1.0);
    if rho.x <= 5.0 || tick.count <= 5.0 {
        return Scalars(rate, 0.0, 1.0, decay);
    }
    let variance = (rho - 4.0) * (rho - 2.0) / rho;
    return Scalars(rate * sqrt(correction(tick, options.log_beta2) * variance.x / variance.y), 1.0, options.eps, decay);
}

fn apply_rule(options: Options, step: Scalars, column: vec4f, raw_grad: vec4f, old: Values) -> Values {
    var x = old;
    let grad = within(add_scaled(raw_grad, x.weight, options.coupled_decay), SQUARABLE);
    x.exp_avg = blend(x.exp_avg, grad, options.share1);
    x.exp_avg_sq = blend(x.exp_avg_sq, grad * grad, options.share2);
    let divisor = add_scaled(vec4(step.floor), sqrt(x.exp_avg_sq), step.adapts);
    let change = ratio(column * step.rate * x.exp_avg, divisor);
    x.weight = fma(x.weight, column * -step.decay, x.weight) - change;
    return x;
}
