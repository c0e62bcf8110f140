// Adds up the sums that a tensor's chunks left in the plan. The result is valid in thread 0.

@group(0) @binding(5) var<storage, read> sums: array<vec4f>;

fn sum_chunks(first: u32, count: u32, thread: u32) -> Totals {
    var own = Totals();
    for (var i = thread; i < count; i += THREADS) {
        own += sums[first + i].xyz;
    }
    return workgroup_totals(own, thread);
}
