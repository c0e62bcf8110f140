struct Options {
    beta1: f32,
    share2: f32,
    weight_decay: f32,
    eps: f32,
    log_beta2: f32,
    warmup_steps: f32,
    r: f32,
    lr_power: f32,
}

struct Scalars {
    lr: f32,
    share: f32,
    root2: f32,
    eps: f32,
}

fn prepare_rule(options: Options, tick: Tick) -> Scalars {
    let lr = tick.lr * select(1.0, tick.count / options.warmup_steps, tick.count < options.warmup_steps);
    let highest = max(lr_max, lr);
    // How much more this step weighs than the last, as a logarithm.
    let rise = (highest - lr_max) / max(lr_max, max(highest * 1e-30, 1e-37));
    let gain = options.r * log_one_plus(1.0 / max(tick.count - 1.0, 1.0)) + options.lr_power * log_one_plus(rise);
    let lost = select(one_minus_exp(-gain), 1.0, lr_max == 0.0 && options.lr_power > 0.0);
    averaged_steps = fma(averaged_steps, -lost, averaged_steps) + 1.0;
    lr_max = highest;
    let root2 = sqrt(correction(tick, options.log_beta2));
    return Scalars(lr, 1.0 / averaged_steps, root2, options.eps * root2);
}

fn apply_rule(options: Options, step: Scalars, column: vec4f, raw_grad: vec4f, old: Values) -> Values {
    var x = old;
    let grad = within(raw_grad, SQUARABLE);
    x.exp_avg_sq = blend(x.exp_avg_sq, grad * grad, options.share2);
    let scaled = ratio(grad * step.root2, sqrt(x.exp_avg_sq) + step.eps);
    let change = within(column * -step.lr * within(add_scaled(scaled, x.weight, options.weight_decay), HUGE), HUGE);
    let z = iterate(x.z, x.weight);
    let averaged = add_scaled(x.weight, within(z - x.weight, HUGE), step.share);
    x.weight = add_scaled(averaged, change, 1.0 - options.beta1 * (1.0 - step.share));
    x.z = marked(within(z + change, HUGE));
    return x;
}
