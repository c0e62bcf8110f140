struct Options {
    share1: f32,
    share2: f32,
    eps: f32,
    coupled_decay: f32,
    decoupled_decay: f32,
}

fn apply_rule(step: Step, lr: vec4f, raw_grad: vec4f, old: Values) -> Values {
    let options = rule_options(step);
    var x = old;
    let grad = within(add_scaled(raw_grad, x.weight, options.coupled_decay), SQUARABLE);
    x.first = blend(x.first, grad, options.share1);
    x.second = blend(x.second, grad * grad, options.share2);
    var square = x.second;
    if HAS_THIRD {
        x.third = max(x.third, x.second);
        square = x.third;
    }
    let root2 = sqrt(step.correction.y);
    let change = ratio(lr * (root2 / step.correction.x) * x.first, sqrt(square) + options.eps * root2);
    x.weight = fma(x.weight, -lr * options.decoupled_decay, x.weight) - change;
    return x;
}
