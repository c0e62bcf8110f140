// Decides which Gaussians to prune and which to split, around the optimizer's `resize_rows`.

struct Plan {
    rows: u32,
    pruned: u32,
    // For each new row, the old row that it continues. A row that splits is listed twice.
    origins: array<u32, MAX_ROWS>,
}

@group(0) @binding(6) var<storage, read_write> plan: Plan;

// A Gaussian is pruned if it covers less than this share of what the average one does.
const MIN_COVER = 0.2;

// Before the resize. One thread is enough for so few rows; a large model would use a prefix sum.
@compute @workgroup_size(1)
fn plan_rows() {
    let old_rows = arrayLength(&gaussians);
    var mean = Score();
    for (var row = 0u; row < old_rows; row++) {
        mean.pixels += work.scores[row].pixels / f32(old_rows);
        mean.error += work.scores[row].error / f32(old_rows);
    }
    var rows = 0u;
    plan.pruned = 0u;
    for (var row = 0u; row < old_rows; row++) {
        let rows_left = old_rows - row;
        let score = work.scores[row];
        work.scores[row] = Score();
        let splits = score.error > mean.error && rows + rows_left < MAX_ROWS;
        if score.pixels < MIN_COVER * mean.pixels {
            plan.pruned++;
            continue;
        }
        for (var copy = 0u; copy <= u32(splits); copy++) {
            plan.origins[rows] = row;
            rows++;
        }
    }
    plan.rows = rows;
}

// After the resize, one thread per row: moves the two copies of a row apart along its longer axis.
@compute @workgroup_size(THREADS)
fn separate(@builtin(global_invocation_id) id: vec3u) {
    let row = id.x;
    if row >= plan.rows {
        return;
    }
    let is_first = row + 1u < plan.rows && plan.origins[row + 1u] == plan.origins[row];
    let is_second = row > 0u && plan.origins[row - 1u] == plan.origins[row];
    if is_first || is_second {
        var half = gaussians[row];
        let axis = u32(half.log_radii.y > half.log_radii.x);
        // Together the halves keep the spread of the whole.
        half.centre += select(-0.7, 0.7, is_first) * exp(half.log_radii[axis]) * axes(half)[axis];
        half.log_radii[axis] += log(0.7);
        gaussians[row] = half;
    }
}
