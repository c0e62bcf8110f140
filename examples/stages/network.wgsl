// A small network with a low-rank adapter beside its body:
//     output = head · softsign(body · input + up · down · input + 0.5)
// Both kernels have the same bindings. `trace` gets the weights there, and `gradients` their gradients.

@group(0) @binding(0) var<storage, read_write> body: array<f32>;
@group(0) @binding(1) var<storage, read_write> head: array<f32>;
@group(0) @binding(2) var<storage, read_write> down: array<f32>;
@group(0) @binding(3) var<storage, read_write> up: array<f32>;
@group(0) @binding(4) var<storage, read> inputs: array<vec4f>;
@group(0) @binding(5) var<storage, read_write> traces: array<Trace>;
@group(0) @binding(6) var<storage, read_write> errors: array<f32>;

// One sample's activations, and the slopes of the loss by what fed them.
struct Trace {
    low: array<f32, RANK>,
    low_slope: array<f32, RANK>,
    hidden: array<f32, HIDDEN>,
    hidden_slope: array<f32, HIDDEN>,
}

// The task to learn.
fn wanted(input: vec4f) -> f32 {
    return 4.0 * input.x * input.y + input.z;
}

// The forward and the backward pass, with one thread a sample. The loss is the mean squared error.
@compute @workgroup_size(THREADS)
fn trace(@builtin(global_invocation_id) id: vec3u) {
    let input = inputs[id.x];
    var own = Trace();
    for (var i = 0u; i < RANK * INPUTS; i++) {
        own.low[i / INPUTS] += down[i] * input[i % INPUTS];
    }
    var error = -wanted(input);
    for (var unit = 0u; unit < HIDDEN; unit++) {
        var sum = 0.0;
        for (var i = 0u; i < INPUTS; i++) {
            sum += body[unit * INPUTS + i] * input[i];
        }
        for (var i = 0u; i < RANK; i++) {
            sum += up[unit * RANK + i] * own.low[i];
        }
        // The shift keeps the network from being an odd function.
        own.hidden[unit] = (sum + 0.5) / (1.0 + abs(sum + 0.5));
        error += head[unit] * own.hidden[unit];
    }
    for (var unit = 0u; unit < HIDDEN; unit++) {
        let rest = 1.0 - abs(own.hidden[unit]);
        own.hidden_slope[unit] = 2.0 * error / f32(SAMPLES) * head[unit] * rest * rest;
        for (var i = 0u; i < RANK; i++) {
            own.low_slope[i] += own.hidden_slope[unit] * up[unit * RANK + i];
        }
    }
    traces[id.x] = own;
    errors[id.x] = error;
}

// Adds up over the samples. Thread `i` takes element `i` of every tensor that is that long.
@compute @workgroup_size(THREADS)
fn gradients(@builtin(global_invocation_id) id: vec3u) {
    let i = id.x;
    var sums = vec4(0.0);
    for (var sample = 0u; sample < SAMPLES; sample++) {
        let input = inputs[sample][i % INPUTS];
        let seen = &traces[sample];
        sums += vec4(
            seen.hidden_slope[i / INPUTS % HIDDEN] * input,
            seen.hidden[i % HIDDEN] * 2.0 * errors[sample] / f32(SAMPLES),
            seen.low_slope[i / INPUTS % RANK] * input,
            seen.hidden_slope[i / RANK % HIDDEN] * seen.low[i % RANK],
        );
    }
    if i < HIDDEN * INPUTS { body[i] = sums[0]; }
    if i < HIDDEN { head[i] = sums[1]; }
    if i < RANK * INPUTS { down[i] = sums[2]; }
    if i < HIDDEN * RANK { up[i] = sums[3]; }
}
