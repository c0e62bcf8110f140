// The ceiling of `fusestep bench`: a step's loads and stores, without its maths.
//
// The host appends the arrays, `update` (which adds a key to one unit of each array but the
// gradients), `fold` (which reduces a unit of gradients to a word) and the constants.

struct Work {
    // The units to visit. A unit is a few elements: as many as one thread takes at a time.
    units: u32,
    // With a mask: where each run of STRIP visible units starts.
    strips: array<u32>,
}

@group(0) @binding(0) var<storage> work: Work;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let start = (id.y * grid.x + id.x) * THREADS * ROUNDS;
    let end = min(start + THREADS * ROUNDS, work.units);
    var all_keys = 0u;
    for (var index = start + thread; index < end; index += THREADS) {
        var at = index;
        if MASKED {
            at = work.strips[index / STRIP] + index % STRIP;
        }
        let key = fold(grads[at]);
        all_keys += key;
        if UPDATES {
            update(at, key);
        }
    }
    // Hardly ever true, but the compiler cannot know that, so it keeps the loads.
    if !UPDATES && all_keys == 0x9e3779b9u {
        update(0u, all_keys);
    }
}
