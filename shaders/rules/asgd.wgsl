struct Options {
    decay: f32,
    lambd: f32,
    alpha: f32,
    t0: f32,
}

struct Scalars {
    rate: f32,
    share: f32,
}

fn prepare_rule(options: Options, tick: Tick) -> Scalars {
    let scalars = Scalars(select(eta, tick.lr, tick.count == 1.0), min(mu, 1.0));
    eta = tick.lr * exp(max(-options.alpha * log_one_plus(options.lambd * tick.lr * tick.count), -80.0));
    // A device's quotient need not be exact, and a share of 1 must copy the weights.
    mu = select(1.0, 1.0 / (tick.count - options.t0), tick.count - options.t0 > 1.0);
    return scalars;
}

fn apply_rule(options: Options, step: Scalars, column: vec4f, grad: vec4f, old: Values) -> Values {
    var x = old;
    let direction = within(add_scaled(grad, x.weight, options.decay), HUGE);
    x.weight = within(x.weight - column * step.rate * direction, HUGE);
    x.ax = blend(x.ax, x.weight, step.share);
    return x;
}
