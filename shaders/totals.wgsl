// Sums over gradients, always added in the same order so that the norm repeats exactly.

// Squares of gradients above LARGE could overflow, so they are summed apart, times SHRINK squared.
const LARGE = 0x1p42f;
const SHRINK = 0x1p-86f;

struct Totals {
    squares: f32,
    shrunk_squares: f32,
    non_finite: u32,
}

var<workgroup> thread_totals: array<Totals, THREADS>;

fn add_totals(a: Totals, b: Totals) -> Totals {
    return Totals(
        a.squares + b.squares,
        a.shrunk_squares + b.shrunk_squares,
        saturating_add(a.non_finite, b.non_finite),
    );
}

// The result is valid in thread 0.
fn workgroup_totals(own: Totals, thread: u32) -> Totals {
    var sum = own;
    for (var stride = THREADS / 2u; stride > 0u; stride /= 2u) {
        if thread >= stride && thread < 2u * stride {
            thread_totals[thread] = sum;
        }
        workgroupBarrier();
        if thread < stride {
            sum = add_totals(sum, thread_totals[thread + stride]);
        }
    }
    return sum;
}
