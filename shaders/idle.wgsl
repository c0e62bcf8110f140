// The step of tensors that are frozen or have no gradient.

@compute @workgroup_size(THREADS)
fn idle(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let index = workgroup_index(id, grid);
    if index < dispatch.chunks {
        let chunk = find_chunk(index);
        keep_up(chunk, thread, read_numbers(chunk), rounds_inside(chunk, thread));
    }
}
