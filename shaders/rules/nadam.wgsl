struct Options {
    share1: f32,
    share2: f32,
    coupled_decay: f32,
    decoupled_decay: f32,
    eps: f32,
    log_beta2: f32,
    log_fade: f32,
}

struct Scalars {
    grad_rate: f32,
    average_rate: f32,
    eps: f32,
    decay: f32,
}

fn prepare_rule(options: Options, tick: Tick) -> Scalars {
    // 1 - mu for this step and the next, in a form that keeps its digits when mu is near 1.
    let fade = exp(max((tick.count + vec2(0.0, 1.0)) * options.log_fade, vec2(-80.0)));
    let withheld = options.share1 + (1.0 - options.share1) * 0.5 * fade;
    let next_mu = 1.0 - withheld.y;
    mu_product *= 1.0 - withheld.x;
    let root2 = sqrt(correction(tick, options.log_beta2));
    let grad_rate = withheld.x / max(1.0 - mu_product, options.share1);
    let average_rate = next_mu / max(1.0 - mu_product * next_mu, options.share1);
    let lr = tick.lr * root2;
    return Scalars(lr * grad_rate, lr * average_rate, options.eps * root2, tick.lr * options.decoupled_decay);
}

fn apply_rule(options: Options, step: Scalars, column: vec4f, raw_grad: vec4f, old: Values) -> Values {
    var x = old;
    let grad = within(add_scaled(raw_grad, x.weight, options.coupled_decay), SQUARABLE);
    x.exp_avg = blend(x.exp_avg, grad, options.share1);
    x.exp_avg_sq = blend(x.exp_avg_sq, grad * grad, options.share2);
    let ahead = within(add_scaled(grad * step.grad_rate, x.exp_avg, step.average_rate), HUGE);
    let change = ratio(column * ahead, sqrt(x.exp_avg_sq) + step.eps);
    x.weight = fma(x.weight, column * -step.decay, x.weight) - change;
    return x;
}
