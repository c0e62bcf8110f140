struct Options {
    shrink: f32,
    growth: f32,
    shortest: f32,
    longest: f32,
}

struct Scalars {
    kept: f32,
    start: f32,
}

fn prepare_rule(options: Options, tick: Tick) -> Scalars {
    return Scalars(f32(tick.count != 1.0), select(0.0, tick.lr, tick.count == 1.0));
}

fn apply_rule(options: Options, step: Scalars, column: vec4f, grad: vec4f, old: Values) -> Values {
    var x = old;
    let agreement = sign(grad) * x.prev;
    let flipped = agreement < vec4(0.0);
    var size = add_scaled(vec4(step.start), x.step_size, step.kept);
    size = select(size, add_scaled(size, size, options.growth), agreement > vec4(0.0));
    size = select(size, size * options.shrink, flipped);
    x.step_size = clamp(size, vec4(options.shortest), vec4(options.longest));
    x.prev = select(grad, vec4(0.0), flipped);
    x.weight -= column * select(sign(grad), vec4(0.0), flipped) * x.step_size;
    return x;
}
