// Sums over gradients, always added in the same order so that the norm repeats exactly.

// Squares of gradients above LARGE could overflow. They are summed apart, after dividing the
// gradients by 2^SHRINK.
const LARGE = 0x1p42f;
const SHRINK = 86u;

struct Totals {
    squares: f32,
    shrunk_squares: f32,
    non_finite: u32,
}

// Gradients are measured after dividing them by 2 to this power, which is exact. Otherwise a
// grown loss scale would make ordinary gradients large, and every step slow.
fn measuring_shift(loss_scale: f32) -> u32 {
    return max(bitcast<u32>(loss_scale) >> 23u, 127u) - 127u;
}

fn add_totals(a: Totals, b: Totals) -> Totals {
    return Totals(
        a.squares + b.squares,
        a.shrunk_squares + b.shrunk_squares,
        saturating_add(a.non_finite, b.non_finite),
    );
}
