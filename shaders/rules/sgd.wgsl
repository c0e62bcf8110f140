struct Options {
    momentum: f32,
    undamped: f32,
    weight_decay: f32,
    nesterov: f32,
}

fn apply_rule(step: Step, lr: vec4f, raw_grad: vec4f, old: Values) -> Values {
    let options = rule_options(step);
    var x = old;
    let grad = within(raw_grad + options.weight_decay * x.weight, HUGE);
    var direction = grad;
    if HAS_FIRST {
        let share = select(options.undamped, 1.0, step.count == 1u);
        x.first = within(options.momentum * x.first + share * grad, HUGE);
        direction = select(x.first, within(grad + options.momentum * x.first, HUGE), options.nesterov != 0.0);
    }
    x.weight -= lr * direction;
    return x;
}
