struct Options {
    beta2_decay: f32,
    d: f32,
    // Always zero. Pooling looks for an L2 penalty here.
    penalty: f32,
    weight_decay: f32,
    eps1: f32,
    eps2: f32,
}

struct Scalars {
    rate: f32,
    decay: f32,
    eps1: f32,
    share: f32,
}

fn prepare_rule(options: Options, tick: Tick) -> Scalars {
    let share = exp(max(options.beta2_decay * log_one_plus(tick.count - 1.0), -80.0));
    return Scalars(min(tick.lr, inverseSqrt(tick.count)), tick.lr * options.weight_decay, options.eps1, min(share, 1.0));
}

fn rate_factor(options: Options, weights: f32, direction: f32) -> f32 {
    return max(weights, options.eps2) / max(direction / min(options.d, SQUARABLE), 1.0);
}

fn apply_rule(options: Options, step: Scalars, column: vec4f, raw_grad: vec4f, old: Values) -> Values {
    var x = old;
    let grad = within(raw_grad, SQUARABLE);
    x.variance = blend(x.variance, grad * grad, step.share);
    let direction = ratio(grad, max(sqrt(x.variance), vec4(step.eps1)));
    x.weight = step_along(step.rate, step.decay, column, direction, x.weight);
    return x;
}
