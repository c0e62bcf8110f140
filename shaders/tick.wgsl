// What a rule's `prepare_rule` is given. Twin: `Tick` in src/rules/declaration.rs.

struct Tick {
    // Counts this step, so it starts at 1.
    count: f32,
    // The tensor's rate, with the schedule applied.
    lr: f32,
}

// For an exponent of at most zero. Near zero the plain form cancels, so the series takes over.
fn one_minus_exp(exponent: f32) -> f32 {
    let x = max(exponent, -80.0);
    let tail = 1.0 / 5040 + x * (1.0 / 40320 + x * (1.0 / 362880 + x * (1.0 / 3628800 + x * (1.0 / 39916800))));
    let sum = 1.0 + x * (1.0 / 2 + x * (1.0 / 6 + x * (1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x * tail)))));
    return select(1.0 - exp(x), -x * sum, x > -1.0);
}

// The bias correction 1 - beta^count.
fn correction(tick: Tick, log_beta: f32) -> f32 {
    return one_minus_exp(tick.count * log_beta);
}

// ln(1 + x) for an x that is not negative. Near 1, `log` may be off by more than its result.
fn log_one_plus(x: f32) -> f32 {
    let q = min(x, 1.0) / (2.0 + min(x, 1.0));
    let s = q * q;
    let sum = 1.0 + s * (1.0 / 3 + s * (1.0 / 5 + s * (1.0 / 7 + s * (1.0 / 9 + s * (1.0 / 11 + s * (1.0 / 13))))));
    return select(log(1.0 + min(x, HUGE)), 2.0 * q * sum, x <= 1.0);
}
