//! Moves rows to where they continue after growing or pruning. Twin: `shaders/gather.wgsl`.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::control::SharedBuffers;
use super::device::Gpu;
use super::pipelines::{GATHER, dispatch};
use super::range::{ALIGNMENT, BufferRange};
use super::shader::{CONTROL_THREADS, Shader};
use super::store::Segment;
use crate::error::Result;
use crate::model::description::Description;
use crate::model::layout::{Array, Coding};
use crate::model::tensor::Tensor;

/// The shader's `Gather`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct GatherJob {
    pub units_per_word: u32,
    pub units_per_row: u32,
    pub old_rows: u32,
    pub fills: u32,
    pub fill: u32,
    pub counts: u32,
    pub source_word: u32,
    pub source_start: u32,
    pub source_len: u32,
    pub target_word: u32,
    pub target_start: u32,
    pub target_len: u32,
    pub origins_word: u32,
}

struct Gatherer<'a> {
    gpu: &'a Gpu,
    shared: &'a SharedBuffers,
    origins: &'a BufferRange,
    pass: wgpu::ComputePass<'a>,
}

/// `lots` has, for each lot, its tensor's position in `old`, its old segments and its new ones.
pub(super) fn gather_rows<'a>(
    gpu: &Gpu,
    shared: &SharedBuffers,
    old: &Description,
    origins: &BufferRange,
    lots: impl Iterator<Item = (usize, &'a [Segment], &'a [Segment])>,
    encoder: &mut wgpu::CommandEncoder,
) -> Result<()> {
    let mut pass = encoder.begin_compute_pass(&Default::default());
    pass.set_pipeline(&gpu.pipelines.get(Shader::Gather)?);
    let (mut gatherer, mut old_rows) = (Gatherer { gpu, shared, origins, pass }, 0);
    for (position, sources, targets) in lots {
        let tensor = &old.tensors[position];
        old_rows = tensor.rows() as u32;
        for target in targets {
            for (array, coding) in target.layout.codings() {
                gatherer.move_array(
                    tensor,
                    (array, coding),
                    old.start(tensor, array),
                    sources,
                    target,
                )?;
            }
        }
    }
    // A last pass moves nothing, and counts the origins that are out of range.
    let counting = GatherJob {
        units_per_word: 1,
        units_per_row: 1,
        old_rows,
        counts: 1,
        ..GatherJob::zeroed()
    };
    gatherer.record(counting, 0..origins.size / 4, None, None)
}

impl Gatherer<'_> {
    fn move_array(
        &mut self,
        tensor: &Tensor,
        (array, coding): (Array, Coding),
        start: f64,
        sources: &[Segment],
        target: &Segment,
    ) -> Result<()> {
        // 16-bit elements move one by one; everything else in words.
        let per_word = if coding.element_size() == 2 { 2 } else { 1 };
        let units = |elements| coding.bytes(elements) * per_word / 4;
        // Rows have one pooled moment each, and all are in the first segment.
        let (units_per_row, sources) = match coding.is_pooled() {
            true => (1, &sources[..sources.len().min(1)]),
            false => (units(tensor.row_len()), sources),
        };
        let (target_buffer, target_byte) = target.locate(array, target.elements.start);
        // A tensor that had no rows still needs the pass that fills.
        for index in 0..sources.len().max(1) {
            let source = sources
                .get(index)
                .map(|source| (source.locate(array, source.elements.start), &source.elements));
            let held = |elements: &Range<u64>| match coding.is_pooled() {
                true => tensor.rows(),
                false => units(elements.end - elements.start),
            };
            let job = GatherJob {
                units_per_word: per_word as u32,
                units_per_row: units_per_row as u32,
                old_rows: tensor.rows() as u32,
                fills: (index == 0).into(),
                fill: coding.word(start),
                source_word: source.map_or(0, |((_, byte), _)| byte / 4) as u32,
                source_start: source.map_or(0, |(_, elements)| units(elements.start)) as u32,
                source_len: source.map_or(0, |(_, elements)| held(elements)) as u32,
                target_word: (target_byte / 4) as u32,
                ..GatherJob::zeroed()
            };
            let wanted = units(target.elements.start)..units(target.elements.end);
            self.record(job, wanted, source.map(|((buffer, _), _)| buffer), Some(target_buffer))?;
        }
        Ok(())
    }

    /// Does `job` for these units of the target, in parts whose origins fit a binding.
    fn record(
        &mut self,
        job: GatherJob,
        units: Range<u64>,
        source: Option<&wgpu::Buffer>,
        target: Option<&wgpu::Buffer>,
    ) -> Result<()> {
        let Self { gpu, shared, origins, .. } = *self;
        let (per_word, per_row) = (u64::from(job.units_per_word), u64::from(job.units_per_row));
        // Short enough for that even with one unit a row.
        let longest = (gpu.binding_limit() - 2 * ALIGNMENT) / 4;
        for first in units.clone().step_by(longest as usize) {
            let len = longest.min(units.end - first);
            let origins_start = origins.offset + first / per_row * 4;
            let window = origins_start - origins_start % ALIGNMENT;
            let origins_end = origins.offset + (first + len).div_ceil(per_row) * 4;
            let part = GatherJob {
                target_word: job.target_word + ((first - units.start) / per_word) as u32,
                target_start: first as u32,
                target_len: len as u32,
                origins_word: ((origins_start - window) / 4) as u32,
                ..job
            };
            let part = gpu.constant("fusestep gather", bytemuck::cast_slice(&[part]))?;
            let ranges = [
                BufferRange::whole(&shared.control),
                BufferRange::whole(&part),
                BufferRange::new(&origins.buffer, window, origins_end - window),
                BufferRange::whole(source.unwrap_or(&part)),
                target.map_or_else(|| shared.placeholder(0), BufferRange::whole),
            ];
            self.pass.set_bind_group(0, &gpu.pipelines.bind(&GATHER, &ranges), &[]);
            dispatch(&mut self.pass, len.div_ceil(per_word * u64::from(CONTROL_THREADS)) as u32);
        }
        Ok(())
    }
}
