struct Options {
    momentum: f32,
    undamped: f32,
    weight_decay: f32,
    nesterov: f32,
}

fn apply_rule(step: Step, lr: vec4f, raw_grad: vec4f, old: Values) -> Values {
    let options = rule_options(step);
    var x = old;
    let grad = within(add_scaled(raw_grad, x.weight, options.weight_decay), HUGE);
    var direction = grad;
    if HAS_FIRST {
        let share = select(options.undamped, 1.0, step.count == 1u);
        x.first = within(add_scaled(share * grad, x.first, options.momentum), HUGE);
        direction = select(x.first, within(add_scaled(grad, x.first, options.momentum), HUGE), options.nesterov != 0.0);
    }
    x.weight -= lr * direction;
    return x;
}
