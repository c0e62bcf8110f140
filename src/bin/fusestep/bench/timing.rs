//! Taking samples fairly on a machine whose speed drifts.

use std::time::{Duration, Instant};

use anyhow::Result;
use fusestep::{Gpu, wgpu};

/// How long one contestant runs before the next has its turn.
const TURN: Duration = Duration::from_millis(10);
/// The median of fewer turns would be at the mercy of one hiccup.
const MIN_ROUNDS: usize = 3;

/// Times in milliseconds, in ascending order. Never empty.
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn quantile(&self, share: f64) -> f64 {
        let at = share * (self.0.len() - 1) as f64;
        let (low, high) = (self.0[at as usize], self.0[at.ceil() as usize]);
        low + (high - low) * at.fract()
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}

/// The milliseconds that `work` takes by the wall clock.
pub fn wall_ms(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    // A clock may not tick at all during the shortest kernels.
    Ok(start.elapsed().max(Duration::from_nanos(1)).as_secs_f64() * 1e3)
}

/// Samples for one turn. In a turn of several, the first only refills the caches.
fn turn(mut time: impl FnMut() -> Result<f64>) -> Result<Vec<f64>> {
    let (start, mut samples) = (Instant::now(), vec![time()?]);
    while start.elapsed() < TURN {
        samples.push(time()?);
    }
    Ok(samples.split_off(usize::from(samples.len() > 1)))
}

/// The shortest time in one turn: a quick way to rank contestants.
pub fn best_of_turn(time: impl FnMut() -> Result<f64>) -> Result<f64> {
    Ok(turn(time)?.into_iter().fold(f64::INFINITY, f64::min))
}

/// Gives the contestants turns until they have had `seconds` each, on average.
pub fn interleave<C: Copy>(
    contestants: &[C],
    seconds: f64,
    mut time: impl FnMut(C) -> Result<f64>,
) -> Result<Vec<Samples>> {
    let mut samples = vec![Vec::new(); contestants.len()];
    let end = Instant::now() + Duration::from_secs_f64(seconds * contestants.len() as f64);
    for _ in (0..).take_while(|&round| round < MIN_ROUNDS || Instant::now() < end) {
        for (&contestant, samples) in contestants.iter().zip(&mut samples) {
            samples.extend(turn(|| time(contestant))?);
        }
    }
    samples.iter_mut().for_each(|samples| samples.sort_by(f64::total_cmp));
    Ok(samples.into_iter().map(Samples).collect())
}

pub fn wait(gpu: &Gpu) -> Result<()> {
    gpu.device().poll(wgpu::PollType::wait_indefinitely())?;
    Ok(())
}

/// Records, submits and waits.
pub fn complete(
    gpu: &Gpu,
    record: impl FnOnce(&mut wgpu::CommandEncoder) -> Result<()>,
) -> Result<()> {
    let mut encoder = gpu.device().create_command_encoder(&Default::default());
    record(&mut encoder)?;
    gpu.queue().submit([encoder.finish()]);
    wait(gpu)
}

pub fn buffer(gpu: &Gpu, size: u64, usage: wgpu::BufferUsages) -> wgpu::Buffer {
    let label = Some("fusestep bench");
    gpu.device().create_buffer(&wgpu::BufferDescriptor {
        label,
        size,
        usage,
        mapped_at_creation: false,
    })
}

/// The device's own clock.
pub struct Timestamps {
    queries: wgpu::QuerySet,
    resolved: wgpu::Buffer,
    readable: wgpu::Buffer,
}

impl Timestamps {
    pub fn new(gpu: &Gpu) -> Option<Self> {
        use wgpu::BufferUsages as Usage;
        let ty = wgpu::QueryType::Timestamp;
        gpu.device().features().contains(wgpu::Features::TIMESTAMP_QUERY).then(|| Self {
            queries: gpu.device().create_query_set(&wgpu::QuerySetDescriptor {
                label: None,
                ty,
                count: 2,
            }),
            resolved: buffer(gpu, 16, Usage::QUERY_RESOLVE | Usage::COPY_SRC),
            readable: buffer(gpu, 16, Usage::MAP_READ | Usage::COPY_DST),
        })
    }

    /// The milliseconds that the device spends on what `record` records.
    pub fn time(
        &self,
        gpu: &Gpu,
        record: impl FnOnce(&mut wgpu::CommandEncoder) -> Result<()>,
    ) -> Result<f64> {
        // Empty passes, because a timestamp between passes needs a further feature.
        let stamp = |encoder: &mut wgpu::CommandEncoder, index| {
            let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
                query_set: &self.queries,
                beginning_of_pass_write_index: None,
                end_of_pass_write_index: Some(index),
            });
            encoder
                .begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
        };
        complete(gpu, |encoder| {
            stamp(encoder, 0);
            record(encoder)?;
            stamp(encoder, 1);
            encoder.resolve_query_set(&self.queries, 0..2, &self.resolved, 0);
            encoder.copy_buffer_to_buffer(&self.resolved, 0, &self.readable, 0, 16);
            // A failed mapping surfaces when the range is taken.
            encoder.map_buffer_on_submit(&self.readable, wgpu::MapMode::Read, .., drop);
            Ok(())
        })?;
        let [start, end]: [u64; 2] =
            bytemuck::pod_read_unaligned(&self.readable.get_mapped_range(..)?);
        self.readable.unmap();
        Ok(end.saturating_sub(start) as f64 * f64::from(gpu.queue().get_timestamp_period()) / 1e6)
    }
}
