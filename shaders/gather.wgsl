// Moves one array's rows to where they continue after growing or pruning.
// One thread writes one word of the target, which holds one or two units.

struct Gather {
    units_per_word: u32,
    units_per_row: u32,
    old_rows: u32,
    // Non-zero in the first pass over a target, which fills it; later passes add other sources.
    fills: u32,
    fill: u32,
    // Non-zero in the pass that only counts the origins that are out of range.
    counts: u32,
    // For each array: its first word in the binding, its first unit in the tensor, its units.
    source_word: u32,
    source_start: u32,
    source_len: u32,
    target_word: u32,
    target_start: u32,
    target_len: u32,
    origins_word: u32,
}

const FRESH_ROW = 0xffffffffu;

@group(0) @binding(1) var<storage, read> job: Gather;
@group(0) @binding(2) var<storage, read> origins: array<u32>;
@group(0) @binding(3) var<storage, read> old_words: array<u32>;
@group(0) @binding(4) var<storage, read_write> new_words: array<u32>;

@compute @workgroup_size(THREADS)
fn gather(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) grid: vec3u) {
    let index = id.y * grid.x * THREADS + id.x;
    let first = index * job.units_per_word;
    if first >= job.target_len {
        return;
    }
    if job.counts != 0u {
        let origin = origins[job.origins_word + index];
        if origin >= job.old_rows && origin != FRESH_ROW {
            atomicAdd(&control.status.invalid_rows, 1u);
        }
        return;
    }
    let width = 32u / job.units_per_word;
    var word = select(new_words[job.target_word + index], job.fill, job.fills != 0u);
    for (var lane = 0u; lane < min(job.units_per_word, job.target_len - first); lane++) {
        let unit = job.target_start + first + lane;
        let column = unit % job.units_per_row;
        let origin = origins[job.origins_word + unit / job.units_per_row - job.target_start / job.units_per_row];
        // Wraps to a large number before the source's start.
        let at = origin * job.units_per_row + column - job.source_start;
        if origin < job.old_rows && at < job.source_len {
            let source = old_words[job.source_word + at / job.units_per_word];
            word = insertBits(word, source >> (at % job.units_per_word * width), lane * width, width);
        }
    }
    new_words[job.target_word + index] = word;
}
