struct Options {
    share: f32,
    // The gradient's share in the start of the iteration. It is zero without Nesterov's momentum.
    ahead: f32,
    weight_decay: f32,
}

struct Scalars {
    lr: f32,
    decay: f32,
}

fn prepare_rule(options: Options, tick: Tick) -> Scalars {
    return Scalars(tick.lr, tick.lr * options.weight_decay);
}

// Elements of the matrix that the iteration starts from, given the buffer before this step.
fn start_rule(options: Options, grad: vec4f, momentum_buffer: vec4f) -> vec4f {
    return blend(blend(momentum_buffer, grad, options.share), grad, options.ahead);
}

fn apply_rule(options: Options, step: Scalars, direction: vec4f, grad: vec4f, old: Values) -> Values {
    var x = old;
    x.momentum_buffer = blend(x.momentum_buffer, grad, options.share);
    x.weight = add_scaled(within(add_scaled(x.weight, x.weight, -step.decay), HUGE), direction, -step.lr);
    return x;
}
