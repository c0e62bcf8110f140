// Adds up the sums that a tensor's chunks left in the plan, with one workgroup a tensor.

@group(0) @binding(5) var<storage, read> sums: array<vec4f>;

@compute @workgroup_size(THREADS)
fn tally(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let index = workgroup_index(id, grid);
    if index >= settings.tensors {
        return;
    }
    let tensor = tensors[index];
    var own = Totals();
    for (var i = thread; i < tensor.sums; i += THREADS) {
        own += sums[tensor.first_sum + i].xyz;
    }
    let squares = workgroup_totals(own, thread);
    if thread == 0u {
        control.steps[index].norms = vec4(sqrt(squares), 0.0);
    }
}
