struct Options {
    share: f32,
    eps: f32,
    weight_decay: f32,
    momentum: f32,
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
    var variance = x.square_avg;
    if KEEPS_GRAD_AVG {
        x.grad_avg = blend(x.grad_avg, grad, options.share);
        variance = max(variance - x.grad_avg * x.grad_avg, vec4(0.0));
    }
    var direction = ratio(grad, sqrt(variance) + options.eps);
    if KEEPS_MOMENTUM_BUFFER {
        x.momentum_buffer = within(add_scaled(direction, x.momentum_buffer, options.momentum), HUGE);
        direction = x.momentum_buffer;
    }
    x.weight -= column * step.lr * direction;
    return x;
}
