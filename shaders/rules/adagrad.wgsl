struct Options {
    lr_decay: f32,
    weight_decay: f32,
    eps: f32,
}

fn apply_rule(step: Step, lr: vec4f, raw_grad: vec4f, old: Values) -> Values {
    let options = rule_options(step);
    var x = old;
    let grad = within(add_scaled(raw_grad, x.weight, options.weight_decay), SQUARABLE);
    x.second = within(fma(grad, grad, x.second), HUGE);
    let decay = 1.0 / (1.0 + (f32(step.count) - 1.0) * options.lr_decay);
    x.weight -= ratio(lr * decay * grad, sqrt(x.second) + options.eps);
    return x;
}
