//! The Gaussians: one tensor that the optimizer owns, with a row for each.

use anyhow::Result;
use fusestep::{
    Adam, BufferRange, Decay, Description, Gpu, GpuOptimizer, Schedule, Tensor, TensorId, wgpu,
};

use crate::common::kernels::{Kernels, READ, WRITE, submit_and_read, upload, zeroed};
use crate::common::picture::Picture;

const FIRST_ROWS: u32 = 48;
const MAX_ROWS: u32 = 300;
/// A step sees a square of this many pixels a side.
const SIDE: u32 = 32;
/// The learning rates of the shader's `Gaussian`: centre, radii, colour and angle.
const COLUMN_RATES: [f32; 8] = [0.3, 0.3, 0.04, 0.04, 0.02, 0.02, 0.02, 0.06];

pub struct Model<'a> {
    pub optimizer: GpuOptimizer,
    pub tensor: TensorId,
    pub rows: u32,
    picture: &'a Picture,
    kernels: Kernels,
    mask: BufferRange,
    pixels: BufferRange,
    work: BufferRange,
    drawing: BufferRange,
    plan: BufferRange,
}

impl<'a> Model<'a> {
    /// The learning rates fall over `steps`.
    pub fn new(gpu: &Gpu, picture: &'a Picture, steps: u32) -> Result<Self> {
        let mut description = Description::new(Adam { lr: 1.0, eps: 1e-15, ..Adam::default() });
        description.options.schedule =
            Schedule { warmup_steps: 0, decay: Decay::Cosine { steps, end_factor: 0.02 } };
        let shape = [FIRST_ROWS as usize, COLUMN_RATES.len()];
        let tensor = description.add_tensor(Tensor::new("gaussians", shape));
        let mut optimizer = GpuOptimizer::new(gpu, description)?;
        optimizer.set_column_rates(tensor, Some(&COLUMN_RATES))?;

        let mut random = fastrand::Rng::with_seed(0);
        let log_radius = (0.5 * (picture.area() as f32 / FIRST_ROWS as f32).sqrt()).ln();
        let scattered = (0..FIRST_ROWS).flat_map(|_| {
            let [x, y] = [picture.width, picture.height].map(|side| side as f32 * random.f32());
            [x, y, log_radius + 0.1, log_radius, 0.5, 0.5, 0.5, 3.0 * random.f32()]
        });
        optimizer.write_weights(tensor, &scattered.collect::<Vec<_>>())?;

        let kernels = Kernels::new(
            gpu,
            concat!(include_str!("gaussians.wgsl"), include_str!("resize.wgsl")),
            &[
                ("PICTURE_WIDTH", picture.width),
                ("PICTURE_HEIGHT", picture.height),
                ("SIDE", SIDE),
                ("MAX_ROWS", MAX_ROWS),
            ],
            &[WRITE, WRITE, WRITE, READ, WRITE, WRITE, WRITE],
            &["cull", "forward", "backward", "next_square", "plan_rows", "separate"],
        );
        Ok(Self {
            optimizer,
            tensor,
            rows: FIRST_ROWS,
            picture,
            kernels,
            mask: zeroed(gpu, 4 * MAX_ROWS),
            pixels: upload(gpu, &picture.pixels),
            // The shader's `Work`.
            work: zeroed(gpu, 8 + 12 * MAX_ROWS),
            drawing: zeroed(gpu, 16 * picture.area()),
            // The shader's `Plan`.
            plan: zeroed(gpu, 8 + 4 * MAX_ROWS),
        })
    }

    /// A resize moves the tensor, so its ranges are asked for again each time.
    fn begin(&self) -> Result<(wgpu::CommandEncoder, wgpu::BindGroup)> {
        let bindings = self.kernels.bind(&[
            &self.optimizer.weight_ranges(self.tensor)?[0],
            &self.optimizer.grad_ranges(self.tensor)?[0],
            &self.mask,
            &self.pixels,
            &self.work,
            &self.drawing,
            &self.plan,
        ]);
        Ok((self.optimizer.gpu().device().create_command_encoder(&Default::default()), bindings))
    }

    /// Trains for `steps` steps, all in one submit, and returns each square as it was last drawn.
    pub fn train(&mut self, steps: u32) -> Result<Picture> {
        let rows = self.rows;
        let mask = BufferRange::new(&self.mask.buffer, 0, 4 * u64::from(rows));
        self.optimizer.bind_mask(self.tensor, Some(mask))?;
        let passes =
            [("cull", rows), ("forward", SIDE * SIDE), ("backward", rows), ("next_square", 1)];
        let (mut encoder, bindings) = self.begin()?;
        for _ in 0..steps {
            self.kernels.record(&mut encoder, &bindings, &passes);
            self.optimizer.record(&mut encoder)?;
        }
        Ok(self.picture.with_pixels(submit_and_read(self.optimizer.gpu(), encoder, &self.drawing)?))
    }

    /// Splits the Gaussians that fit worst and prunes those that cover little. Returns how many were pruned.
    pub fn split_and_prune(&mut self) -> Result<u32> {
        let (mut encoder, bindings) = self.begin()?;
        self.kernels.record(&mut encoder, &bindings, &[("plan_rows", 1)]);
        // Only two counts come to the host, which must allocate the new rows.
        let counts = BufferRange::new(&self.plan.buffer, 0, 8);
        let counts: Vec<u32> = submit_and_read(self.optimizer.gpu(), encoder, &counts)?;
        let (rows, pruned) = (counts[0], counts[1]);

        let origins = BufferRange::new(&self.plan.buffer, 8, 4 * u64::from(rows));
        self.optimizer.resize_rows(&[self.tensor], &origins)?;
        self.rows = rows;

        let (mut encoder, bindings) = self.begin()?;
        self.kernels.record(&mut encoder, &bindings, &[("separate", rows)]);
        self.optimizer.gpu().queue().submit([encoder.finish()]);
        Ok(pruned)
    }
}
