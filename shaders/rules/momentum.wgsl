struct Options {
    share: f32,
}

struct Scalars {
    lr: f32,
}

fn prepare_rule(options: Options, tick: Tick) -> Scalars {
    return Scalars(tick.lr);
}

fn apply_rule(options: Options, step: Scalars, column: vec4f, grad: vec4f, old: Values) -> Values {
    var x = old;
    x.momentum_buffer = blend(x.momentum_buffer, grad, options.share);
    x.weight -= column * step.lr * x.momentum_buffer;
    return x;
}
