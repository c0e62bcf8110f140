struct Options {
    share: f32,
    eps: f32,
    weight_decay: f32,
}

struct Scalars {
    lr: f32,
}

fn prepare_rule(options: Options, tick: Tick) -> Scalars {
    return Scalars(tick.lr);
}

fn apply_rule(options: Options, step: Scalars, column: vec4f, raw_grad: vec4f, old: Values) -> Values {
    var x = old;
    let grad = within(add_scaled(raw_grad, x.weight, options.weight_decay), SQUARABLE);
    x.square_avg = blend(x.square_avg, grad * grad, options.share);
    let delta = within(ratio(sqrt(x.acc_delta + options.eps) * grad, sqrt(x.square_avg + options.eps)), SQUARABLE);
    x.acc_delta = blend(x.acc_delta, delta * delta, options.share);
    x.weight -= column * step.lr * delta;
    return x;
}
