struct Options {
    share1: f32,
    share2: f32,
    weight_decay: f32,
    eps: f32,
    log_beta1: f32,
}

struct Scalars {
    rate: f32,
}

fn prepare_rule(options: Options, tick: Tick) -> Scalars {
    return Scalars(tick.lr / correction(tick, options.log_beta1));
}

fn apply_rule(options: Options, step: Scalars, column: vec4f, raw_grad: vec4f, old: Values) -> Values {
    var x = old;
    let grad = within(add_scaled(raw_grad, x.weight, options.weight_decay), SQUARABLE);
    x.exp_avg = blend(x.exp_avg, grad, options.share1);
    x.exp_inf = max(add_scaled(x.exp_inf, x.exp_inf, -options.share2), abs(grad) + options.eps);
    x.weight -= column * step.rate * ratio(x.exp_avg, x.exp_inf);
    return x;
}
