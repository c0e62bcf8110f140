// What reduce.wgsl adds up for statistics: the squares of gradients, of weights and of updates.

alias Totals = vec3f;

fn add_totals(a: Totals, b: Totals) -> Totals {
    return a + b;
}
