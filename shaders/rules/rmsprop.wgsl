struct Options {
    share: f32,
    eps: f32,
    weight_decay: f32,
    momentum: f32,
}

fn apply_rule(step: Step, lr: vec4f, raw_grad: vec4f, old: Values) -> Values {
    let options = rule_options(step);
    var x = old;
    let grad = within(add_scaled(raw_grad, x.weight, options.weight_decay), SQUARABLE);
    x.second = blend(x.second, grad * grad, options.share);
    var variance = x.second;
    if HAS_THIRD {
        x.third = blend(x.third, grad, options.share);
        variance = max(variance - x.third * x.third, vec4(0.0));
    }
    var direction = ratio(grad, sqrt(variance) + options.eps);
    if HAS_FIRST {
        x.first = within(add_scaled(direction, x.first, options.momentum), HUGE);
        direction = x.first;
    }
    x.weight -= lr * direction;
    return x;
}
