//! Moves bytes between host and device in bounded pieces. Running out of staging memory would
//! lose the device.

use futures_intrusive::channel::shared::oneshot_channel;

use super::device::Gpu;
use super::faults;
use super::range::BufferRange;
use crate::error::Result;
use crate::optimizer::blocking::cannot_block;

/// The most bytes in one piece.
const STAGING: u64 = 8 << 20;
/// What even the smallest upload is taken to hold while it waits.
const UPLOAD_OVERHEAD: u64 = 8 << 10;

/// Uploads go in batches of about two pieces: the device copies one while the next is staged.
#[derive(Debug, Default)]
pub(super) struct Uploads {
    staged_bytes: u64,
    in_flight: Option<wgpu::SubmissionIndex>,
}

impl Gpu {
    pub(super) fn wait(&self) -> Result<()> {
        if cfg!(target_family = "wasm") {
            return Err(cannot_block());
        }
        faults::poll(&self.device, wgpu::PollType::wait_indefinitely())
    }

    /// The index is `None` in a browser, and when the submit failed.
    pub(super) fn submit(
        &self,
        record: impl FnOnce(&mut wgpu::CommandEncoder) -> Result<()>,
    ) -> Result<Option<wgpu::SubmissionIndex>> {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        record(&mut encoder)?;
        // wgpu 31 returns an option here, and wgpu 30 the index itself.
        #[allow(clippy::useless_conversion)]
        Ok(self.queue.submit([encoder.finish()]).into())
    }

    /// Writes whole words.
    pub(super) fn upload(
        &self,
        buffer: &wgpu::Buffer,
        offset: u64,
        bytes: &[u8],
        uploads: &mut Uploads,
    ) -> Result<()> {
        faults::guarded_now(&self.device, "an upload", || {
            for (offset, piece) in
                (offset..).step_by(STAGING as usize).zip(bytes.chunks(STAGING as usize))
            {
                if uploads.staged_bytes >= 2 * STAGING {
                    let next = Uploads { staged_bytes: 0, in_flight: self.submit(|_| Ok(()))? };
                    if let Some(previous) = std::mem::replace(uploads, next).in_flight {
                        let until_copied = wgpu::PollType::Wait {
                            submission_index: Some(previous),
                            timeout: None,
                        };
                        faults::poll(&self.device, until_copied)?;
                    }
                }
                self.queue.write_buffer(buffer, offset, piece);
                uploads.staged_bytes += piece.len() as u64 + UPLOAD_OVERHEAD;
            }
            Ok(())
        })
    }

    /// A new storage buffer that holds `words`.
    pub(crate) fn filled(&self, words: &[u32]) -> Result<wgpu::Buffer> {
        let (size, usage) = (size_of_val(words).max(4) as u64, wgpu::BufferUsages::empty());
        let buffer = faults::guarded_now(&self.device, "a buffer", || {
            Ok(self.storage("fusestep", size, usage))
        })?;
        self.upload(&buffer, 0, bytemuck::cast_slice(words), &mut Uploads::default())?;
        Ok(buffer)
    }

    pub(super) fn readable(&self, size: u64) -> wgpu::Buffer {
        let usage = wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST;
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: Some("fusestep read-back"),
            size,
            usage,
            mapped_at_creation: false,
        })
    }

    /// Hands the ranges' bytes to `sink`, in order. Small ranges share a round trip.
    pub(crate) async fn download(
        &self,
        ranges: &[BufferRange],
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let total: u64 = ranges.iter().map(|range| range.end() - range.offset).sum();
        let capacity = total.min(STAGING).min(self.binding_limit());
        if capacity == 0 {
            return Ok(());
        }
        let staging =
            faults::guarded(&self.device, "a read-back", || Ok(self.readable(capacity))).await?;
        // Each piece with its place in `staging`.
        let (mut batch, mut used) = (Vec::new(), 0);
        for range in ranges {
            let mut done = 0;
            while done < range.size {
                let size = (range.size - done).min(capacity - used);
                batch.push((BufferRange::new(&range.buffer, range.offset + done, size), used));
                (done, used) = (done + size, used + size.next_multiple_of(4));
                if used == capacity {
                    self.round_trip(&staging, &std::mem::take(&mut batch), &mut sink).await?;
                    used = 0;
                }
            }
        }
        if !batch.is_empty() {
            self.round_trip(&staging, &batch, &mut sink).await?;
        }
        // In a browser, a dropped buffer would wait for the garbage collector.
        if cfg!(target_family = "wasm") {
            staging.destroy();
        }
        Ok(())
    }

    async fn round_trip(
        &self,
        staging: &wgpu::Buffer,
        batch: &[(BufferRange, u64)],
        sink: &mut impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let (sender, receiver) = oneshot_channel();
        let sender = std::sync::Arc::new(sender);
        let on_mapped = sender.clone();
        let copy = |encoder: &mut wgpu::CommandEncoder| {
            for (piece, at) in batch {
                encoder.copy_buffer_to_buffer(
                    &piece.buffer,
                    piece.offset,
                    staging,
                    *at,
                    piece.end() - piece.offset,
                );
            }
            Ok(())
        };
        #[cfg_attr(target_family = "wasm", allow(unused_variables))]
        let submission = faults::guarded(&self.device, "a read-back", || {
            let submission = self.submit(copy)?;
            staging.map_async(wgpu::MapMode::Read, .., move |mapped| {
                drop(on_mapped.send(mapped.map_err(|error| error.to_string())))
            });
            Ok(submission)
        })
        .await?;
        // A browser polls by itself. Elsewhere a thread does, so that awaiting never blocks.
        #[cfg(not(target_family = "wasm"))]
        {
            let (device, sender) = (self.device.clone(), sender.clone());
            let wait = move || {
                let until_copied =
                    wgpu::PollType::Wait { submission_index: submission, timeout: None };
                if let Err(error) = faults::poll_unchecked(&device, until_copied) {
                    drop(sender.send(Err(error.to_string())));
                }
            };
            let spawned = std::thread::Builder::new().spawn(wait);
            spawned.map_err(|error| crate::error::Error::OutOfMemory {
                what: format!("a thread to wait in ({error})"),
            })?;
        }
        drop(sender);
        let mapped = receiver.receive().await.unwrap_or_else(|| Err("it was abandoned".into()));
        let view = mapped
            .and_then(|()| staging.get_mapped_range(..).map_err(|error| error.to_string()))
            .map_err(|cause| faults::unmappable(&self.device, cause))?;
        batch
            .iter()
            .try_for_each(|(piece, at)| sink(&view[*at as usize..][..piece.size as usize]))?;
        drop(view);
        faults::guarded_now(&self.device, "a read-back", || {
            staging.unmap();
            Ok(())
        })
    }

    pub(super) async fn download_vec(&self, range: BufferRange) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let sink = |piece: &[u8]| {
            bytes.extend_from_slice(piece);
            Ok(())
        };
        self.download(&[range], sink).await?;
        Ok(bytes)
    }
}
