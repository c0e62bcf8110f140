struct Options {
    share1: f32,
    share2: f32,
    coupled_decay: f32,
    decoupled_decay: f32,
    eps: f32,
    log_beta1: f32,
    log_beta2: f32,
}

struct Scalars {
    rate: f32,
    eps: f32,
    decay: f32,
    share2: f32,
}

fn prepare_rule(options: Options, tick: Tick) -> Scalars {
    let root2 = sqrt(correction(tick, options.log_beta2));
    let rate = tick.lr * (root2 / correction(tick, options.log_beta1));
    return Scalars(rate, options.eps * root2, tick.lr * options.decoupled_decay, options.share2);
}

fn apply_rule(options: Options, step: Scalars, column: vec4f, raw_grad: vec4f, old: Values) -> Values {
    var x = old;
    let grad = within(add_scaled(raw_grad, x.weight, options.coupled_decay), SQUARABLE);
    x.exp_avg = blend(x.exp_avg, grad, options.share1);
    x.exp_avg_sq = blend(x.exp_avg_sq, grad * grad, step.share2);
    var square = x.exp_avg_sq;
    if KEEPS_MAX_EXP_AVG_SQ {
        x.max_exp_avg_sq = max(x.max_exp_avg_sq, square);
        square = x.max_exp_avg_sq;
    }
    let change = ratio(column * step.rate * x.exp_avg, sqrt(square) + step.eps);
    x.weight = fma(x.weight, column * -step.decay, x.weight) - change;
    return x;
}
