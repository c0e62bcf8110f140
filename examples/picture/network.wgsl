// A perceptron from a pixel's position to its colour: sines of the position, then LAYERS layers.
//
// A layer is a matrix with a row for each of its WIDTH inputs, and one more for the bias. Its
// columns are the outputs, taken in quads of four. The last layer has one quad.

const QUADS = WIDTH / 4u;
const ROWS = WIDTH + 1u;
const LAST = LAYERS - 1u;

alias Vector = array<vec4f, QUADS>;

// What one pixel of the batch leaves for `weight_gradients`.
struct Sample {
    inputs: array<Vector, LAYERS>,
    // The gradient of the scaled loss by each layer's outputs, before the activation.
    deltas: array<Vector, LAYERS>,
}

struct Batch {
    // Counted on the device, so that each step of a submit draws other pixels.
    step: u32,
    samples: array<Sample, BATCH>,
}

// All threads read the same weight at the same time, which is what uniform buffers do fastest.
@group(0) @binding(0) var<uniform> weights: array<vec4u, (WEIGHT_BYTES + 15u) / 16u>;
@group(0) @binding(1) var<storage, read_write> grads: array<u32>;
@group(0) @binding(2) var<uniform> loss_scale: f32;
@group(0) @binding(3) var<uniform> seed: u32;
@group(0) @binding(4) var<storage, read> picture: array<vec4f>;
@group(0) @binding(5) var<storage, read_write> batch: Batch;
@group(0) @binding(6) var<storage, read_write> drawing: array<vec4f>;

fn output_quads(layer: u32) -> u32 {
    return select(QUADS, 1u, layer == LAST);
}

fn place(layer: u32, row: u32, quad: u32) -> u32 {
    return layer * ROWS * QUADS + row * output_quads(layer) + quad;
}

fn weight(layer: u32, row: u32, quad: u32) -> vec4f {
    return load_weights(place(layer, row, quad));
}

// The weights from one quad of inputs to one quad of outputs.
fn tile(layer: u32, input: u32, output: u32) -> mat4x4f {
    let row = 4u * input;
    return mat4x4f(
        weight(layer, row, output),
        weight(layer, row + 1u, output),
        weight(layer, row + 2u, output),
        weight(layer, row + 3u, output),
    );
}

// Waves that get shorter and turn, so that the network can draw edges in every direction.
fn encode(pixel: u32) -> Vector {
    let position = vec2f(vec2(pixel % PICTURE_WIDTH, pixel / PICTURE_WIDTH)) / f32(PICTURE_SIDE);
    var waves: Vector;
    for (var quad = 0u; quad < QUADS; quad++) {
        let turn = 0.6 * f32(quad);
        let rotation = mat2x2f(cos(turn), sin(turn), -sin(turn), cos(turn));
        let phase = 3.0 * exp2(3.5 * f32(quad) / f32(QUADS)) * (rotation * position);
        waves[quad] = vec4(sin(phase), cos(phase));
    }
    return waves;
}

// The activation: a ReLU with a rounded corner. With a sharp one, any change in rounding moves the
// final loss by several percent, which would hide what the `precision` example measures.
const CORNER = 0.025;

fn squareplus(x: vec4f) -> vec4f {
    return 0.5 * x + sqrt(0.25 * x * x + CORNER);
}

fn squareplus_slope(output: vec4f) -> vec4f {
    return output * output / (output * output + CORNER);
}

fn forward(layer: u32, inputs: Vector) -> Vector {
    var outputs: Vector;
    for (var output = 0u; output < output_quads(layer); output++) {
        var sum = weight(layer, WIDTH, output);
        for (var input = 0u; input < QUADS; input++) {
            sum += tile(layer, input, output) * inputs[input];
        }
        outputs[output] = select(squareplus(sum), 0.5 + sum, layer == LAST);
    }
    return outputs;
}

// From one layer's deltas to those of the layer before.
fn backward(layer: u32, inputs: Vector, deltas: Vector) -> Vector {
    var earlier: Vector;
    for (var input = 0u; input < QUADS; input++) {
        var sum = vec4(0.0);
        for (var output = 0u; output < output_quads(layer); output++) {
            sum += deltas[output] * tile(layer, input, output);
        }
        earlier[input] = sum * squareplus_slope(inputs[input]);
    }
    return earlier;
}

fn hash(value: u32) -> u32 {
    var x = (value ^ (value >> 16u)) * 0x85ebca6bu;
    x = (x ^ (x >> 13u)) * 0xc2b2ae35u;
    return x ^ (x >> 16u);
}

// One thread per sample: forward from a random pixel, then back through the layers.
@compute @workgroup_size(THREADS)
fn backpropagate(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= BATCH {
        return;
    }
    let pixel = hash(hash(seed) + batch.step * BATCH + id.x) % arrayLength(&picture);
    let sample = &batch.samples[id.x];
    var x = encode(pixel);
    for (var layer = 0u; layer < LAYERS; layer++) {
        sample.inputs[layer] = x;
        x = forward(layer, x);
    }
    var deltas: Vector;
    deltas[0] = vec4(x[0].rgb - picture[pixel].rgb, 0.0) * (2.0 * loss_scale / f32(3u * BATCH));
    for (var layer = LAST; layer > 0u; layer--) {
        sample.deltas[layer] = deltas;
        deltas = backward(layer, sample.inputs[layer], deltas);
    }
    sample.deltas[0] = deltas;
}

// One thread per tile: sums its gradient over the batch. The first tiles also store the bias's.
@compute @workgroup_size(THREADS)
fn weight_gradients(@builtin(global_invocation_id) id: vec3u) {
    let input = id.x % QUADS;
    let output = id.x / QUADS % QUADS;
    let layer = id.x / (QUADS * QUADS);
    if layer > LAST || output >= output_quads(layer) {
        return;
    }
    var sums = mat4x4f();
    var bias = vec4f();
    for (var sample = 0u; sample < BATCH; sample++) {
        let x = batch.samples[sample].inputs[layer][input];
        let delta = batch.samples[sample].deltas[layer][output];
        sums += mat4x4f(x.x * delta, x.y * delta, x.z * delta, x.w * delta);
        bias += delta;
    }
    for (var row = 0u; row < 4u; row++) {
        store_grads(place(layer, 4u * input + row, output), sums[row]);
    }
    if input == 0u {
        store_grads(place(layer, WIDTH, output), bias);
    }
    if id.x == 0u {
        batch.step++;
    }
}

// One thread per pixel.
@compute @workgroup_size(THREADS)
fn draw(@builtin(global_invocation_id) id: vec3u) {
    if id.x < arrayLength(&drawing) {
        var x = encode(id.x);
        for (var layer = 0u; layer < LAYERS; layer++) {
            x = forward(layer, x);
        }
        drawing[id.x] = vec4(x[0].rgb, 0.0);
    }
}
