//! A small network on buffers of its own, which fusestep updates in place.

use anyhow::Result;
use fusestep::{
    BufferRange, Decay, Description, Format, Gpu, GpuOptimizer, Group, Precision, Schedule,
    StepOptions, Storage, Tensor, wgpu,
};

use crate::common::kernels::{Kernels, READ, UNIFORM, WRITE, submit_and_read, upload, zeroed};
use crate::common::picture::Picture;

const LAYERS: u32 = 3;
/// The inputs of every layer: a multiple of 4.
const WIDTH: u32 = 32;
/// The pixels that one step sees.
const BATCH: u32 = 128;
const PARAMETERS: u32 = (WIDTH + 1) * ((LAYERS - 1) * WIDTH + 4);

/// Clipping, a short warm-up, and a rate that falls to zero over `steps`.
pub fn options(steps: u32, seed: u32) -> StepOptions {
    let warmup_steps = steps / 20;
    let decay = Decay::Cosine { steps: steps - warmup_steps, end_factor: 0.0 };
    StepOptions {
        max_grad_norm: Some(1.0),
        schedule: Schedule { warmup_steps, decay },
        seed,
        ..StepOptions::default()
    }
}

pub struct Network<'a> {
    pub optimizer: GpuOptimizer,
    picture: &'a Picture,
    kernels: Kernels,
    bindings: wgpu::BindGroup,
    drawing: BufferRange,
}

impl<'a> Network<'a> {
    /// The seed in `options` also picks the first weights and the batches.
    pub fn new(
        gpu: &Gpu,
        picture: &'a Picture,
        group: Group,
        options: StepOptions,
    ) -> Result<Self> {
        let mut description = Description::new(group);
        description.options = options;
        let layers: Vec<_> = (1..=LAYERS)
            .map(|layer| {
                let shape = [WIDTH as usize + 1, if layer < LAYERS { WIDTH as usize } else { 4 }];
                let tensor = Tensor::new(format!("layer{layer}"), shape);
                (description.add_tensor(tensor.storage(Storage::Borrowed)), shape[0] * shape[1])
            })
            .collect();
        let mut optimizer = GpuOptimizer::new(gpu, description)?;

        // All layers lie in one buffer of weights and one of gradients.
        let Precision { params: weight_format, grads: grad_format, .. } = group.precision;
        let weights = zeroed(gpu, (PARAMETERS * weight_format.size() as u32).next_multiple_of(16));
        let grads = zeroed(gpu, PARAMETERS * grad_format.size() as u32);
        let mut random = fastrand::Rng::with_seed(options.seed.into());
        let mut start = 0;
        for (id, len) in layers {
            let part = |all: &BufferRange, format: Format| {
                let bytes = |elements| (elements * format.size()) as u64;
                BufferRange::new(&all.buffer, bytes(start), bytes(len))
            };
            optimizer.bind_weights(id, part(&weights, weight_format))?;
            optimizer.bind_grads(id, Some(part(&grads, grad_format)))?;
            let spread = 2.0 / (WIDTH as f32).sqrt();
            let values: Vec<_> = (0..len).map(|_| spread * (random.f32() - 0.5)).collect();
            optimizer.write_weights(id, &values)?;
            start += len;
        }

        let kernels = compile(gpu, picture, group.precision);
        let drawing = zeroed(gpu, 16 * picture.area());
        let bindings = kernels.bind(&[
            &weights,
            &grads,
            &optimizer.loss_scale_range(),
            &upload(gpu, &[options.seed]),
            &upload(gpu, &picture.pixels),
            // The shader's `Batch`.
            &zeroed(gpu, 16 + BATCH * 2 * LAYERS * WIDTH * 4),
            &drawing,
        ]);
        Ok(Self { optimizer, picture, kernels, bindings, drawing })
    }

    /// Trains for `steps` steps, all in one submit, and returns what the network then draws.
    pub fn train(&mut self, steps: u32) -> Result<Picture> {
        let gpu = self.optimizer.gpu().clone();
        let mut encoder = gpu.device().create_command_encoder(&Default::default());
        for _ in 0..steps {
            let passes =
                [("backpropagate", BATCH), ("weight_gradients", LAYERS * (WIDTH / 4).pow(2))];
            self.kernels.record(&mut encoder, &self.bindings, &passes);
            self.optimizer.record(&mut encoder)?;
        }
        self.kernels.record(&mut encoder, &self.bindings, &[("draw", self.picture.area())]);
        Ok(self.picture.with_pixels(submit_and_read(&gpu, encoder, &self.drawing)?))
    }
}

fn compile(gpu: &Gpu, picture: &Picture, precision: Precision) -> Kernels {
    let constants = [
        ("LAYERS", LAYERS),
        ("WIDTH", WIDTH),
        ("BATCH", BATCH),
        ("WEIGHT_BYTES", PARAMETERS * precision.params.size() as u32),
        ("PICTURE_WIDTH", picture.width),
        ("PICTURE_SIDE", picture.width.max(picture.height)),
        ("F32", Format::F32 as u32),
        ("BF16", Format::Bf16 as u32),
        ("WEIGHT_FORMAT", precision.params as u32),
        ("GRAD_FORMAT", precision.grads as u32),
    ];
    Kernels::new(
        gpu,
        concat!(include_str!("formats.wgsl"), include_str!("network.wgsl")),
        &constants,
        &[UNIFORM, WRITE, UNIFORM, UNIFORM, READ, WRITE, WRITE],
        &["backpropagate", "weight_gradients", "draw"],
    )
}
