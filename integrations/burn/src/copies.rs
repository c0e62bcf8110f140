//! Copies tensors on the device, in as few commands as their places allow.

use fusestep::{BufferRange, Gpu};

/// Bounds the buffer through which copies within one page go.
const SCRATCH_BYTES: u64 = 1 << 24;

struct Copy {
    source: BufferRange,
    target: wgpu::Buffer,
    target_offset: u64,
}

/// Each command costs a barrier, which takes far longer than copying a small tensor. But Burn
/// mostly puts tensors that are made one after another side by side, so one command can take many.
pub(crate) struct Copies {
    list: Vec<Copy>,
    /// Burn's allocations start at multiples of this.
    alignment: u64,
}

impl Copies {
    pub fn new(alignment: u64) -> Self {
        Self { list: Vec::new(), alignment }
    }

    /// Nothing else sees `target`'s allocation, so the padding after it may be written too.
    pub fn add(&mut self, mut source: BufferRange, target: &BufferRange) {
        source.size = source.size.next_multiple_of(4);
        if let Some(last) = self.list.last_mut() {
            let padded = last.source.size.next_multiple_of(self.alignment);
            if (&source.buffer, source.offset) == (&last.source.buffer, last.source.offset + padded)
                && (&target.buffer, target.offset) == (&last.target, last.target_offset + padded)
            {
                last.source.size = padded + source.size;
                return;
            }
        }
        self.list.push(Copy {
            source,
            target: target.buffer.clone(),
            target_offset: target.offset,
        });
    }

    pub fn submit(self, gpu: &Gpu) {
        let Some(largest) = self.list.iter().map(|copy| copy.source.size).max() else { return };
        let mut encoder = gpu.device().create_command_encoder(&Default::default());
        let mut scratch = None;
        for Copy { source, target, target_offset } in &self.list {
            let BufferRange { buffer, offset, size, .. } = source;
            if buffer != target {
                encoder.copy_buffer_to_buffer(buffer, *offset, target, *target_offset, *size);
                continue;
            }
            // wgpu does not copy from a buffer to itself.
            let scratch = scratch.get_or_insert_with(|| {
                gpu.device().create_buffer(&wgpu::BufferDescriptor {
                    label: Some("fusestep scratch"),
                    size: largest.min(SCRATCH_BYTES),
                    usage: wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST,
                    mapped_at_creation: false,
                })
            });
            for start in (0..*size).step_by(SCRATCH_BYTES as usize) {
                let piece = SCRATCH_BYTES.min(size - start);
                encoder.copy_buffer_to_buffer(buffer, offset + start, scratch, 0, piece);
                encoder.copy_buffer_to_buffer(scratch, 0, target, target_offset + start, piece);
            }
        }
        gpu.queue().submit([encoder.finish()]);
    }
}
