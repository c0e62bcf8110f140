struct Options {
    weight_decay: f32,
    eps: f32,
    lr_decay: f32,
}

struct Scalars {
    rate: f32,
}

fn prepare_rule(options: Options, tick: Tick) -> Scalars {
    return Scalars(tick.lr / (1.0 + (tick.count - 1.0) * options.lr_decay));
}

fn apply_rule(options: Options, step: Scalars, column: vec4f, raw_grad: vec4f, old: Values) -> Values {
    var x = old;
    let grad = within(add_scaled(raw_grad, x.weight, options.weight_decay), SQUARABLE);
    x.sum = within(fma(grad, grad, x.sum), HUGE);
    x.weight -= ratio(column * step.rate * grad, sqrt(x.sum) + options.eps);
    return x;
}
