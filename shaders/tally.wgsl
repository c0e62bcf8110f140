// Finds the norms for statistics, with one workgroup a tensor.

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
    let squares = sum_chunks(tensor.first_sum, tensor.sums, thread);
    if thread == 0u {
        control.steps[index].norms = vec4(sqrt(squares), 0.0);
    }
}
