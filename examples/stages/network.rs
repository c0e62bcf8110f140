//! The network's tensors and data, and the kernels of `network.wgsl`.

use anyhow::Result;
use fusestep::{BufferRange, GpuOptimizer, Tensor, wgpu};

use crate::common::kernels::{Kernels, READ, WRITE, submit_and_read, upload, zeroed};

const INPUTS: u32 = 4;
const HIDDEN: u32 = 16;
const RANK: u32 = 2;
/// A multiple of the workgroup size.
const SAMPLES: u32 = 128;

/// The body, the head and the adapter's two halves, in the order of their bindings.
pub fn tensors() -> [Tensor; 4] {
    [
        ("body.weight", [HIDDEN, INPUTS]),
        ("head.weight", [1, HIDDEN]),
        ("adapter.down", [RANK, INPUTS]),
        ("adapter.up", [HIDDEN, RANK]),
    ]
    .map(|(name, shape)| Tensor::new(name, shape.map(|size| size as usize)))
}

/// Scattered values from -0.5 to 0.5, by a formula that any language can repeat.
pub fn scattered(len: u64, seed: f64) -> Vec<f32> {
    (1..=len).map(|index| 0.5 * (seed * (index * index) as f64).sin() as f32).collect()
}

pub struct Network {
    kernels: Kernels,
    of_weights: wgpu::BindGroup,
    of_grads: wgpu::BindGroup,
    errors: BufferRange,
}

impl Network {
    /// Binds the tensors that `optimizer` has now. Zeros stand in for the others.
    pub fn new(optimizer: &GpuOptimizer) -> Result<Self> {
        let gpu = optimizer.gpu();
        let kernels = Kernels::new(
            gpu,
            include_str!("network.wgsl"),
            &[("INPUTS", INPUTS), ("HIDDEN", HIDDEN), ("RANK", RANK), ("SAMPLES", SAMPLES)],
            &[WRITE, WRITE, WRITE, WRITE, READ, WRITE, WRITE],
            &["trace", "gradients"],
        );
        let inputs = upload(gpu, &scattered((SAMPLES * INPUTS).into(), 1.0));
        let (traces, errors) =
            (zeroed(gpu, 8 * (RANK + HIDDEN) * SAMPLES), zeroed(gpu, 4 * SAMPLES));
        let bind = |ranges_of: fn(&GpuOptimizer, _) -> fusestep::Result<Vec<BufferRange>>| {
            let mut ranges = Vec::new();
            for tensor in tensors() {
                ranges.push(match optimizer.find(&tensor.name) {
                    Some(id) => ranges_of(optimizer, id)?.remove(0),
                    None => zeroed(gpu, 4 * tensor.elements() as u32),
                });
            }
            let ranges: Vec<_> = ranges.iter().chain([&inputs, &traces, &errors]).collect();
            anyhow::Ok(kernels.bind(&ranges))
        };
        let (of_weights, of_grads) =
            (bind(GpuOptimizer::weight_ranges)?, bind(GpuOptimizer::grad_ranges)?);
        Ok(Self { kernels, of_weights, of_grads, errors })
    }

    pub fn record_gradients(&self, encoder: &mut wgpu::CommandEncoder) {
        self.kernels.record(encoder, &self.of_weights, &[("trace", SAMPLES)]);
        self.kernels.record(encoder, &self.of_grads, &[("gradients", HIDDEN * INPUTS)]);
    }

    /// Takes that many steps in one submit, and returns the loss before the last of them.
    pub fn train(&self, optimizer: &mut GpuOptimizer, steps: u32) -> Result<f32> {
        let mut encoder = optimizer.gpu().device().create_command_encoder(&Default::default());
        for _ in 0..steps {
            self.record_gradients(&mut encoder);
            optimizer.record(&mut encoder)?;
        }
        let errors: Vec<f32> = submit_and_read(optimizer.gpu(), encoder, &self.errors)?;
        Ok(errors.iter().map(|error| error * error).sum::<f32>() / SAMPLES as f32)
    }
}
