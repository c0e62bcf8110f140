struct Options {
    share: f32,
}

fn apply_rule(step: Step, lr: vec4f, grad: vec4f, old: Values) -> Values {
    var x = old;
    x.first = blend(x.first, grad, rule_options(step).share);
    x.weight -= lr * x.first;
    return x;
}
