// A picture made of 2D Gaussians: a pixel is the mean of their colours, weighted by their densities.
// A step sees one square of the picture.

// One row of the tensor. Lengths are in pixels.
struct Gaussian {
    centre: vec2f,
    log_radii: vec2f,
    colour: vec3f,
    angle: f32,
}

// Sums over a Gaussian's share of each pixel, since the last resize.
struct Score {
    pixels: f32,
    error: f32,
}

struct Work {
    // Counted on the device, so that each step of a submit sees another square.
    step: u32,
    // The visible rows, as a list.
    listed: atomic<u32>,
    list: array<u32, MAX_ROWS>,
    scores: array<Score, MAX_ROWS>,
}

@group(0) @binding(0) var<storage, read_write> gaussians: array<Gaussian>;
@group(0) @binding(1) var<storage, read_write> grads: array<Gaussian>;
@group(0) @binding(2) var<storage, read_write> visible: array<u32>;
@group(0) @binding(3) var<storage, read> picture: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> work: Work;
// A colour, and the sum of its weights.
@group(0) @binding(5) var<storage, read_write> drawing: array<vec4f>;

const SIZE = vec2(PICTURE_WIDTH, PICTURE_HEIGHT);
// A Gaussian ends this many radii from its centre.
const REACH = 3.0;
// Taken off every density, so that it ends without a jump.
const RIM = exp(-0.5 * REACH * REACH);
// The weight of a black background, which pulls Gaussians towards pixels that they barely cover.
const BACKGROUND = 0.03;

// The pixels from `low` up to, but not including, `high`.
struct Box {
    low: vec2u,
    high: vec2u,
}

fn square() -> Box {
    let grid = (SIZE + SIDE - 1u) / SIDE;
    // A prime stride visits every square once before it repeats one.
    let index = work.step % (grid.x * grid.y) * 103u % (grid.x * grid.y);
    let low = vec2(index % grid.x, index / grid.x) * SIDE;
    return Box(low, min(low + SIDE, SIZE));
}

// The Gaussian's axes, as columns.
fn axes(gaussian: Gaussian) -> mat2x2f {
    let along = vec2(cos(gaussian.angle), sin(gaussian.angle));
    return mat2x2f(along, vec2(-along.y, along.x));
}

// The part of the square that the Gaussian reaches.
fn footprint(gaussian: Gaussian) -> Box {
    let radii = exp(gaussian.log_radii);
    let along = axes(gaussian)[0];
    let reach = REACH * vec2(length(along * radii), length(along.yx * radii));
    let seen = square();
    let low = vec2u(max(ceil(gaussian.centre - reach), vec2(0.0)));
    let high = vec2u(max(ceil(gaussian.centre + reach), vec2(0.0)));
    return Box(max(low, seen.low), min(high, seen.high));
}

// Where a pixel lies along the Gaussian's axes, in radii.
fn offset(gaussian: Gaussian, pixel: vec2u) -> vec2f {
    return (vec2f(pixel) - gaussian.centre) * axes(gaussian) * exp(-gaussian.log_radii);
}

fn density(at: vec2f) -> f32 {
    return max(exp(-0.5 * dot(at, at)) - RIM, 0.0);
}

// One thread per row: writes the mask that the optimizer reads.
@compute @workgroup_size(THREADS)
fn cull(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= arrayLength(&gaussians) {
        return;
    }
    let box = footprint(gaussians[id.x]);
    visible[id.x] = u32(all(box.low < box.high));
    if visible[id.x] != 0u {
        work.list[atomicAdd(&work.listed, 1u)] = id.x;
    }
}

// One thread per pixel of the square.
@compute @workgroup_size(THREADS)
fn forward(@builtin(global_invocation_id) id: vec3u) {
    let seen = square();
    let pixel = seen.low + vec2(id.x % SIDE, id.x / SIDE);
    if any(pixel >= seen.high) {
        return;
    }
    var sum = vec4(0.0, 0.0, 0.0, BACKGROUND);
    let listed = atomicLoad(&work.listed);
    for (var i = 0u; i < listed; i++) {
        let gaussian = gaussians[work.list[i]];
        sum += density(offset(gaussian, pixel)) * vec4(gaussian.colour, 1.0);
    }
    drawing[pixel.y * SIZE.x + pixel.x] = vec4(sum.rgb / sum.w, sum.w);
}

// One thread per row. Hidden rows keep a stale gradient, which the optimizer does not read.
@compute @workgroup_size(THREADS)
fn backward(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= arrayLength(&gaussians) || visible[id.x] == 0u {
        return;
    }
    let gaussian = gaussians[id.x];
    let radii = exp(gaussian.log_radii);
    let box = footprint(gaussian);
    var grad = Gaussian();
    var score = work.scores[id.x];
    for (var y = box.low.y; y < box.high.y; y++) {
        for (var x = box.low.x; x < box.high.x; x++) {
            let drawn = drawing[y * SIZE.x + x];
            let residual = drawn.rgb - picture[y * SIZE.x + x].rgb;
            let at = offset(gaussian, vec2(x, y));
            let share = density(at) / drawn.w;
            let slope = select(0.0, share + RIM / drawn.w, share > 0.0);
            let pull = slope * dot(residual, gaussian.colour - drawn.rgb);
            grad.centre += pull * (axes(gaussian) * (at / radii));
            grad.log_radii += pull * at * at;
            grad.colour += share * residual;
            grad.angle += pull * at.x * at.y * (radii.x / radii.y - radii.y / radii.x);
            score.pixels += share;
            score.error += share * dot(residual, residual);
        }
    }
    grads[id.x] = grad;
    work.scores[id.x] = score;
}

@compute @workgroup_size(1)
fn next_square() {
    work.step++;
    atomicStore(&work.listed, 0u);
}
