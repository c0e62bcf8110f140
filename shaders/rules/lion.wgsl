struct Options {
    share1: f32,
    share2: f32,
    weight_decay: f32,
}

fn apply_rule(step: Step, lr: vec4f, grad: vec4f, old: Values) -> Values {
    let options = rule_options(step);
    var x = old;
    let direction = sign(blend(x.first, grad, options.share1));
    x.first = blend(x.first, grad, options.share2);
    x.weight -= lr * within(add_scaled(direction, x.weight, options.weight_decay), HUGE);
    return x;
}
