struct Options {
    share1: f32,
    share2: f32,
    weight_decay: f32,
}

struct Scalars {
    lr: f32,
}

fn prepare_rule(options: Options, tick: Tick) -> Scalars {
    return Scalars(tick.lr);
}

fn apply_rule(options: Options, step: Scalars, column: vec4f, grad: vec4f, old: Values) -> Values {
    var x = old;
    let direction = sign(blend(x.exp_avg, grad, options.share1));
    x.exp_avg = blend(x.exp_avg, grad, options.share2);
    x.weight -= column * step.lr * within(add_scaled(direction, x.weight, options.weight_decay), HUGE);
    return x;
}
