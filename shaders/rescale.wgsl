// Multiplies each tensor's rate by the factor that follows from its survey, with one workgroup a
// tensor. It runs once for each rule that has such a factor.

@compute @workgroup_size(THREADS)
fn rescale(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let index = workgroup_index(id, grid);
    if index >= settings.tensors {
        return;
    }
    let tensor = tensors[index];
    if groups[tensor.group].rule != RULE || tensor.surveys == 0u {
        return;
    }
    let squares = sum_chunks(tensor.first_survey, tensor.surveys, thread);
    if thread == 0u {
        let sizes = sqrt(squares.xy) * tensor.inverse_root;
        let factor = rate_factor(named_options(groups[tensor.group].options), sizes.x, sizes.y);
        control.steps[index].scalars.x = min(control.steps[index].scalars.x * factor, SQUARABLE);
    }
}
