//! Checks on tensors that lie in the caller's buffers.

use anyhow::Result;
use fusestep::verify::Check;
use fusestep::{BufferRange, Description, Gpu, GpuOptimizer, Storage, wgpu};

use crate::judge;

/// Where a borrowed tensor's weights and gradients lie.
#[derive(Clone, Copy)]
pub struct Placement {
    pub name: &'static str,
    weights_at: u64,
    grads_at: u64,
    one_buffer: bool,
}

/// The most that one binding holds under WebGPU's default limits.
const BINDING: u64 = 128 << 20;
/// Enough for the tensor that is borrowed.
const ROOM: u64 = 1 << 20;

impl Placement {
    /// Each needs its own shader or bindings. Only browsers check that writable ones do not overlap.
    pub const ALL: [Self; 4] = [
        Self { name: "unaligned", weights_at: 4, grads_at: 12, one_buffer: false },
        Self { name: "one buffer", weights_at: 0, grads_at: ROOM, one_buffer: true },
        Self {
            name: "one buffer, unaligned",
            weights_at: 4,
            grads_at: ROOM + 12,
            one_buffer: true,
        },
        Self {
            name: "one buffer, two bindings",
            weights_at: 0,
            grads_at: BINDING,
            one_buffer: true,
        },
    ];

    /// Runs `check` with its first tensor borrowed. The others have odd lengths, which a browser
    /// cannot write from the host in a borrowed 16-bit range.
    pub async fn run(self, gpu: &Gpu, check: Check) -> Result<String> {
        let owned = check.description();
        let mut tensors = owned.tensors().map(|(_, tensor)| tensor.clone());
        let first = tensors.next().expect("a check has tensors").storage(Storage::Borrowed);
        let elements = first.elements();
        let mut description = Description::new(check.group);
        description.options = check.options;
        let id = description.add_tensor(first);
        for tensor in tensors {
            description.add_tensor(tensor);
        }

        let weights = storage(gpu, self.grads_at + ROOM);
        let grads = if self.one_buffer { weights.clone() } else { storage(gpu, weights.size()) };
        let precision = check.group.precision;
        let [weight_bytes, grad_bytes] =
            [precision.params, precision.grads].map(|format| elements * format.size() as u64);
        let mut optimizer = GpuOptimizer::new_async(gpu, description).await?;
        optimizer.bind_weights(id, BufferRange::new(&weights, self.weights_at, weight_bytes))?;
        optimizer.bind_grads(id, Some(BufferRange::new(&grads, self.grads_at, grad_bytes)))?;
        let comparison = check.run_async(optimizer).await;
        // Otherwise the memory is held until the next garbage collection.
        weights.destroy();
        judge(comparison?)
    }
}

pub fn storage(gpu: &Gpu, size: u64) -> wgpu::Buffer {
    use wgpu::BufferUsages as Usage;
    gpu.device().create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size,
        usage: Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST,
        mapped_at_creation: false,
    })
}
