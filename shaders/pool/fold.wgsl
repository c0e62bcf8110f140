// Adds up lines of numbers in a pool's buffer, each by a team of threads and in a fixed order.
//
// It runs twice. First a line is the parts that `sum` left for a row or a column, and moves that
// moment on. Then a line is a matrix's row moments, whose mean divides them into row factors.

struct Fold {
    tensor: u32,
    first_workgroup: u32,
    lines: u32,
    len: u32,
    // A power of two.
    team: u32,
    source: u32,
    destination: u32,
    divides: u32,
}

// How many workgroups there are, then where each one's `Fold` starts, and then those.
@group(0) @binding(1) var<storage, read> folds: array<u32>;
@group(0) @binding(2) var<storage, read_write> pools: array<u32>;

var<workgroup> sums: array<f32, THREADS>;

// A part is cleared as it is read, ready for the next step.
fn take(job: Fold, line: u32, index: u32) -> f32 {
    var bits = 0u;
    if index < job.len {
        let at = job.source + line * job.len + index;
        bits = pools[at];
        if job.divides == 0u {
            pools[at] = 0u;
        }
    }
    return bitcast<f32>(bits & ~SIGN);
}

fn divide(job: Fold, line: u32, index: u32, divisor: f32) {
    if index < job.len {
        let at = line * job.len + index;
        pools[job.destination + at] = bitcast<u32>(bitcast<f32>(pools[job.source + at]) / divisor);
    }
}

@compute @workgroup_size(THREADS)
fn fold(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let index = workgroup_index(id, grid);
    if index >= folds[0] {
        return;
    }
    let at = folds[1u + index];
    let job = Fold(folds[at], folds[at + 1u], folds[at + 2u], folds[at + 3u], folds[at + 4u], folds[at + 5u], folds[at + 6u], folds[at + 7u]);
    let line = (index - job.first_workgroup) * (THREADS / job.team) + thread / job.team;
    let member = thread % job.team;
    let end = select(0u, job.len, line < job.lines);
    let visited = member == 0u && end != 0u && pools[job.source + line * job.len] != 0u;

    // Moments are weighted first, since their plain sum could overflow. The loops are written out,
    // because lavapipe cuts long ones short.
    let weight = select(1.0, 1.0 / f32(job.len), job.divides != 0u);
    let stride = job.team;
    var own = vec4(0.0);
    for (var i = member; i < end; i += 4u * stride) {
        let values = vec4(take(job, line, i), take(job, line, i + stride), take(job, line, i + 2u * stride), take(job, line, i + 3u * stride));
        own = add_scaled(own, values, weight);
    }
    sums[thread] = (own.x + own.y) + (own.z + own.w);
    for (var distance = job.team / 2u; distance > 0u; distance /= 2u) {
        workgroupBarrier();
        if member < distance {
            sums[thread] += sums[thread + distance];
        }
    }
    workgroupBarrier();
    let mean = sums[thread - member];

    if job.divides != 0u {
        let divisor = max(mean, max(control.steps[job.tensor].options[FLOOR / 4u][FLOOR % 4u], 0x1p-126f));
        for (var i = member; i < end; i += 4u * stride) {
            divide(job, line, i, divisor);
            divide(job, line, i + stride, divisor);
            divide(job, line, i + 2u * stride, divisor);
            divide(job, line, i + 3u * stride, divisor);
        }
    } else if visited {
        let old = vec4(bitcast<f32>(pools[job.destination + line]));
        pools[job.destination + line] = bitcast<u32>(blend(old, vec4(mean), control.steps[job.tensor].scalars[SHARE]).x);
    }
}
