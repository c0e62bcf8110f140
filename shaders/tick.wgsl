// What a rule's `prepare_rule` is given. Twin: `Tick` in src/rules/declaration.rs.

struct Tick {
    // Counts this step, so it starts at 1.
    count: f32,
    // The tensor's rate, with the schedule applied.
    lr: f32,
}

// The bias correction 1 - beta^count. Near zero the plain form cancels, so the series takes over.
fn correction(tick: Tick, log_beta: f32) -> f32 {
    let x = max(tick.count * log_beta, -80.0);
    let tail = 1.0 / 5040 + x * (1.0 / 40320 + x * (1.0 / 362880 + x * (1.0 / 3628800 + x * (1.0 / 39916800))));
    let sum = 1.0 + x * (1.0 / 2 + x * (1.0 / 6 + x * (1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x * tail)))));
    return select(1.0 - exp(x), -x * sum, x > -1.0);
}
