struct Options {
    momentum: f32,
    undamped: f32,
    weight_decay: f32,
    nesterov: f32,
}

struct Scalars {
    lr: f32,
    share: f32,
}

fn prepare_rule(options: Options, tick: Tick) -> Scalars {
    return Scalars(tick.lr, select(options.undamped, 1.0, tick.count == 1.0));
}

fn apply_rule(options: Options, step: Scalars, column: vec4f, raw_grad: vec4f, old: Values) -> Values {
    var x = old;
    let grad = within(add_scaled(raw_grad, x.weight, options.weight_decay), HUGE);
    var direction = grad;
    if KEEPS_MOMENTUM_BUFFER {
        x.momentum_buffer = within(add_scaled(step.share * grad, x.momentum_buffer, options.momentum), HUGE);
        let ahead = within(add_scaled(grad, x.momentum_buffer, options.momentum), HUGE);
        direction = select(x.momentum_buffer, ahead, options.nesterov != 0.0);
    }
    x.weight -= column * step.lr * direction;
    return x;
}
