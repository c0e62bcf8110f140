// Adds up one `Totals` from each thread of a workgroup, always in the same order.

// This many threads each add up a share of the workgroup, and then one adds up their results.
// That takes two barriers, where halving would take eight.
const GATHERERS = min(THREADS, 16u);

var<workgroup> thread_totals: array<Totals, THREADS>;

fn gather_totals(start: u32, stride: u32, end: u32) -> Totals {
    var sum = Totals();
    for (var i = start; i < end; i += stride) {
        sum = add_totals(sum, thread_totals[i]);
    }
    return sum;
}

// The result is valid in thread 0.
fn workgroup_totals(own: Totals, thread: u32) -> Totals {
    thread_totals[thread] = own;
    workgroupBarrier();
    if THREADS > GATHERERS {
        if thread < GATHERERS {
            thread_totals[thread] = gather_totals(thread, GATHERERS, THREADS);
        }
        workgroupBarrier();
    }
    return gather_totals(0u, 1u, select(0u, GATHERERS, thread == 0u));
}
