//! Takes state to another format on the device. Twin: `shaders/convert.wgsl`.

use bytemuck::{Pod, Zeroable};

use super::control::SharedBuffers;
use super::device::Gpu;
use super::pipelines::{CONVERT, dispatch};
use super::range::BufferRange;
use super::shader::{CONTROL_THREADS, Shader};
use super::store::Segment;
use crate::error::Result;
use crate::formats::int8::{BLOCK, SignedCode};
use crate::model::layout::{Array, Coding};

/// The shader's `Conversion`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Conversion {
    pub source_words: [u32; 4],
    pub target_words: [u32; 4],
    pub source_bytes: u32,
    pub target_bytes: u32,
    pub has_second: u32,
    pub takes_second: u32,
    pub len: u32,
    pub padding: [u32; 3],
}

/// Converts the arrays of state whose coding differs, for the elements that both segments hold.
pub(super) fn convert_state(
    gpu: &Gpu,
    shared: &SharedBuffers,
    code: SignedCode,
    source: &Segment,
    target: &Segment,
    encoder: &mut wgpu::CommandEncoder,
) -> Result<()> {
    let start = source.elements.start.max(target.elements.start);
    let len = source.elements.end.min(target.elements.end).saturating_sub(start);
    for (slot, array) in Array::STATE.into_iter().enumerate() {
        let Some((from, to)) = source.layout[array].zip(target.layout[array]) else { continue };
        // Two 8-bit moments are coded together, with the first.
        if len == 0 || from == to || (to == Coding::Codes && slot > 0) {
            continue;
        }
        let coded =
            [(source, from), (target, to)].into_iter().find(|&(_, coding)| coding == Coding::Codes);
        let has_second =
            coded.is_some_and(|(side, _)| side.layout[Array::State(1)] == Some(Coding::Codes));
        let moments = [Some(Array::State(0)), has_second.then_some(Array::State(1))];
        let alone = [Some(array), None];
        let side = |segment: &Segment, coding, [first, second]: [Option<Array>; 2]| {
            let scales = (coding == Coding::Codes).then_some(Array::Scales);
            let places =
                [first, second, scales, None].map(|array| Some(segment.locate(array?, start)));
            let words = places.map(|place| place.map_or(0, |(_, byte)| (byte / 4) as u32));
            (words, [0, 1].map(|index| places[index].map(|(buffer, _)| BufferRange::whole(buffer))))
        };
        let (source_words, sources) =
            side(source, from, if coded.is_some() { moments } else { alone });
        let (target_words, targets) =
            side(target, to, if to == Coding::Codes { moments } else { alone });
        let [source_bytes, target_bytes] = [from, to].map(|coding| coding.element_size() as u32);
        let job = Conversion {
            source_words,
            target_words,
            source_bytes,
            target_bytes,
            has_second: has_second.into(),
            takes_second: (from == Coding::Codes && slot == 1).into(),
            len: len as u32,
            padding: [0; 3],
        };
        let job =
            BufferRange::whole(&gpu.constant("fusestep conversion", bytemuck::cast_slice(&[job]))?);
        let [first, second] = sources.map(|range| range.unwrap_or_else(|| job.clone()));
        let [new_first, new_second] =
            targets.map(|range| range.unwrap_or_else(|| shared.placeholder(0)));
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&gpu.pipelines.get(Shader::Convert(code))?);
        pass.set_bind_group(
            0,
            &gpu.pipelines.bind(&CONVERT, &[job, first, second, new_first, new_second]),
            &[],
        );
        dispatch(&mut pass, len.div_ceil(BLOCK as u64 * u64::from(CONTROL_THREADS)) as u32);
    }
    Ok(())
}
