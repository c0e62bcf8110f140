// The ceiling of `fusestep bench`: a step's loads and stores, without its maths.
//
// A unit is a few elements: as many as one thread takes at a time. The host appends the constants,
// the arrays, and three things that depend on them:
// - `Unit`, which holds a unit of each array, its index `at`, and its gradients folded into a `key`;
// - `load`, which reads one, from the first ARRAYS arrays;
// - `store`, which adds the key to what was read, and writes that to each array but the gradients.

struct Work {
    // How many units to visit.
    units: u32,
    // With a mask: where each run of STRIP visible units starts.
    strips: array<u32>,
}

@group(0) @binding(0) var<storage> work: Work;

fn fetch(index: u32) -> Unit {
    if MASKED {
        return load(work.strips[index / STRIP] + index % STRIP);
    }
    return load(index);
}

fn finish(unit: Unit) -> u32 {
    if UPDATES {
        store(unit);
    }
    return unit.key;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let start = (id.y * grid.x + id.x) * THREADS * ROUNDS;
    let end = min(start + THREADS * ROUNDS, work.units);
    var index = start + thread;
    var all_keys = 0u;
    // A compiler moves no load past a store, so this loop is what keeps several rounds in flight.
    for (; OVERLAPS && index + 3u * THREADS < end; index += 4u * THREADS) {
        let a = fetch(index);
        let b = fetch(index + THREADS);
        let c = fetch(index + 2u * THREADS);
        let d = fetch(index + 3u * THREADS);
        all_keys += finish(a) + finish(b) + finish(c) + finish(d);
    }
    for (; index < end; index += THREADS) {
        all_keys += finish(fetch(index));
    }
    // Hardly ever true, but the compiler cannot know that, so it keeps the loads.
    if !UPDATES && all_keys == 0x9e3779b9u {
        store(Unit());
    }
}
