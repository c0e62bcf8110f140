//! Each codec in WGSL gives the bits of its Rust twin.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u32x16};

use super::gpu;
use crate::formats::int8;
use crate::formats::noise::{Noise, noise_key};
use crate::formats::tests::*;
use crate::gpu::pipelines;
use crate::simd::LANES;
use crate::{BufferRange, Format};

const CODECS: [&str; 5] = [
    include_str!("../../../shaders/common.wgsl"),
    include_str!("../../../shaders/noise.wgsl"),
    include_str!("../../../shaders/formats/bf16.wgsl"),
    include_str!("../../../shaders/formats/f16.wgsl"),
    include_str!("../../../shaders/formats/int8.wgsl"),
];

/// Asserts that the WGSL `expression`, of the four words `x` and the same as floats `f`, gives
/// what `twin` does for each of `inputs`.
#[track_caller]
fn assert_twins(expression: &str, inputs: &[[u32; 4]], twin: impl Fn([u32; 4]) -> u32) {
    let source = CODECS.concat()
        + &format!(
            "@group(0) @binding(0) var<storage, read> inputs: array<vec4u>;
             @group(0) @binding(1) var<storage, read_write> outputs: array<u32>;
             @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {{
                 let at = min(id.x, arrayLength(&inputs) - 1u);
                 let x = inputs[at];
                 let f = bitcast<vec4f>(x);
                 outputs[at] = bitcast<u32>({expression});
             }}"
        );
    let (gpu, source) = (gpu(), wgpu::ShaderSource::Wgsl(source.into()));
    let pipeline = gpu.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &gpu
            .device
            .create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });
    let buffers = [
        gpu.constant("inputs", inputs.as_flattened()).unwrap(),
        gpu.storage("outputs", 4 * inputs.len() as u64, wgpu::BufferUsages::empty()),
    ];
    let bindings = buffers.iter().map(wgpu::Buffer::as_entire_buffer_binding);
    let group = gpu.bind_group(&pipeline.get_bind_group_layout(0), bindings);
    let record = |encoder: &mut wgpu::CommandEncoder| {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&pipeline);
        pass.set_bind_group(0, &group, &[]);
        pipelines::dispatch(&mut pass, inputs.len().div_ceil(64) as u32);
        Ok(())
    };
    gpu.submit(record).unwrap();
    let bytes = pollster::block_on(gpu.download_vec(BufferRange::whole(&buffers[1]))).unwrap();
    for (&input, got) in inputs.iter().zip(bytemuck::pod_collect_to_vec::<u8, u32>(&bytes)) {
        assert_eq!(got, twin(input), "{expression} of {input:x?}");
    }
}

fn check_half(format: Format) {
    let level = Level::new();
    let stored: Vec<_> = (0..1 << 16).map(|bits| [bits, 0, 0, 0]).collect();
    assert_twins(&format!("{format}_widen(x).x"), &stored, |[bits, ..]| {
        widen(level, format, bits as u16).to_bits()
    });

    let mut random = fastrand::Rng::with_seed(1);
    let modes = |value: f32| {
        [(0, 0), (0, 1), (0xffff, 1), (random.u32(..1 << 16), 1)]
            .map(|(noise, on)| [value.to_bits(), noise, on, 0])
    };
    let values: Vec<_> =
        around_every_value(format).chain([f32::MAX, f32::MIN]).flat_map(modes).collect();
    assert_twins(
        &format!("{format}_narrow(x.xxxx, x.yyyy, x.z != 0u).x"),
        &values,
        |[bits, noise, on, _]| {
            narrow(level, format, f32::from_bits(bits), (on != 0).then_some(noise)).into()
        },
    );
}

#[test]
fn bf16_matches_on_every_value() {
    check_half(Format::Bf16);
}

#[test]
fn f16_matches_on_every_value() {
    check_half(Format::F16);
}

fn random_inputs(input: impl Fn(&mut fastrand::Rng) -> [u32; 4]) -> Vec<[u32; 4]> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..1 << 16).map(|_| input(&mut random)).collect()
}

#[test]
fn int8_matches() {
    let float = f32::from_bits;
    let peaks = random_inputs(|random| {
        let [first, root] = [(); 2].map(|()| random.u32(0x0080_0000..0x7f80_0000));
        [first, root, random.u32(..2), 0]
    });
    assert_twins("int8_scales(f.x, f.y, x.z != 0u)", &peaks, |[first, root, ratio, _]| {
        int8::scales(float(first), float(root), ratio != 0)
    });

    // A value up to 20 octaves under its block's peak, or zero; the scales; noise; and a code.
    let blocks = random_inputs(|random| {
        let peak = random.u32(0x2000_0000..0x5d00_0000);
        let value = if random.u8(..) == 0 { 0 } else { peak - random.u32(..20 << 23) };
        [
            value,
            int8::scales(float(peak), float(peak), true),
            random.u32(..1 << 16),
            random.u32(..256),
        ]
    });
    assert_twins("int8_encode_root(f.xxxx, x.y, x.zzzz).x", &blocks, |[root, scales, noise, _]| {
        encode_root(float(root), scales, noise).into()
    });
    assert_twins("int8_decode_root(x.wwww, x.y).x", &blocks, |[_, scales, _, code]| {
        decode_root(code as u8, scales).to_bits()
    });
    assert_twins("int8_decode_signed(x.wwww, x.y).x", &blocks, |[_, scales, _, code]| {
        decode_signed(code as u8, scales).to_bits()
    });

    // The gain is given, since WGSL's division need not be exact.
    let signed = random_inputs(|random| {
        let value = (random.f32() * 2.0 - 1.0).powi(3);
        [value.to_bits(), (200.0 + 60.0 * random.f32()).to_bits(), random.u32(..1 << 16), 0]
    });
    assert_twins(
        "int8_encode_signed(f.xxxx, f.y, x.zzzz).x",
        &signed,
        |[value, gain, noise, _]| encode_signed(float(value), float(gain), noise).into(),
    );
}

#[test]
fn noise_matches() {
    let inputs = random_inputs(|random| [(); 4].map(|()| random.u32(..)));
    // Reached by moving on from three vectors before.
    let draws = |[seed, name, count, element]: [u32; 4]| {
        dispatch!(Level::new(), simd => {
            let start = u32x16::splat(simd, element.wrapping_sub(3 * LANES as u32));
            let mut noise = Noise::new(noise_key(seed, name, count), start);
            let [.., draw] = [(); 4].map(|()| noise.draw());
            [draw.upper()[0], draw.lower()[0]]
        })
    };
    let noise = "element_noise(noise_key(x.x, x.y, x.z), x.wwww)";
    assert_twins(&format!("upper_noise({noise}).x"), &inputs, |input| draws(input)[0]);
    assert_twins(&format!("lower_noise({noise}).x"), &inputs, |input| draws(input)[1]);
}
