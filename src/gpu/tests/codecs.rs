//! Each codec in WGSL gives the bits of its Rust twin.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u32x16};

use super::gpu;
use crate::formats::format::Format;
use crate::formats::int8;
use crate::formats::int8::SignedCode;
use crate::formats::tests::*;
use crate::gpu::range::BufferRange;
use crate::gpu::{pipelines, shader};
use crate::math::noise::{Noise, noise_key};
use crate::math::simd::LANES;

const CODECS: [&str; 6] = [
    include_str!("../../../shaders/common.wgsl"),
    include_str!("../../../shaders/noise.wgsl"),
    include_str!("../../../shaders/formats/bf16.wgsl"),
    include_str!("../../../shaders/formats/f16.wgsl"),
    include_str!("../../../shaders/formats/halves.wgsl"),
    include_str!("../../../shaders/guards.wgsl"),
];

/// Asserts that the WGSL `expression`, of the four words `x` and the same as floats `f`, gives
/// what `twin` does for each of `inputs`.
#[track_caller]
fn assert_twins(expression: &str, inputs: &[[u32; 4]], twin: impl Fn([u32; 4]) -> u32) {
    assert_twins_in(SignedCode::Fine, expression, inputs, twin);
}

#[track_caller]
fn assert_twins_in(
    code: SignedCode,
    expression: &str,
    inputs: &[[u32; 4]],
    twin: impl Fn([u32; 4]) -> u32,
) {
    let source = CODECS.concat()
        + &shader::int8(code)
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
    let bindings = buffers.each_ref().map(BufferRange::whole);
    let group = gpu.pipelines.bind_for(&pipeline.get_bind_group_layout(0), &bindings);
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
        let value = widen(level, format, bits as u16);
        // CPUs make an f16 NaN quiet. No NaN is ever stored, so the shader saves that work.
        let quiet = if value.is_nan() && format == Format::F16 { !bits << 13 & 1 << 22 } else { 0 };
        value.to_bits() ^ quiet
    });

    let mut random = fastrand::Rng::with_seed(1);
    let modes = |value: f32| {
        [(0, 0), (0, 1), (0xffff, 1), (random.u32(..1 << 16), 1)]
            .map(|(noise, on)| [value.to_bits(), noise, on, 0])
    };
    let values: Vec<_> =
        around_every_value(format).chain([f32::MAX, f32::MIN]).flat_map(modes).collect();
    assert_twins(
        &format!("{format}_narrow(f.xxxx, x.yyyy, x.z != 0u).x >> 16u"),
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
    assert_twins("int8_pack(int8_tops(f.xy, x.z != 0u))", &peaks, |[first, root, ratio, _]| {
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
    assert_twins(
        "int8_encode_root(f.xxxx, int8_unpack(x.y), x.zzzz)",
        &blocks,
        |[root, scales, noise, _]| u32::from_le_bytes([encode_root(float(root), scales, noise); 4]),
    );
    assert_twins(
        "int8_decode_root(x.w << 8u, int8_unpack(x.y)).y",
        &blocks,
        |[_, scales, _, code]| decode_root(code as u8, scales).to_bits(),
    );
    for code in [SignedCode::Fine, SignedCode::Wide] {
        let decoded = "int8_decode_signed(x.w << 16u, int8_unpack(x.y)).z";
        assert_twins_in(code, decoded, &blocks, |[_, scales, _, byte]| {
            decode_signed(code, byte as u8, scales).to_bits()
        });
        // The gain is given, since WGSL's division need not be exact. It is a power of two, since
        // neither need fuse a multiplication with an addition.
        let signed = random_inputs(|random| {
            let value = (random.f32() * 2.0 - 1.0).powi(9);
            [value.to_bits(), 2_f32.powi(random.i32(7..=16)).to_bits(), random.u32(..1 << 16), 0]
        });
        let encoded = "int8_encode_signed(f.xxxx, f.y, x.zzzz)";
        assert_twins_in(code, encoded, &signed, |[value, gain, noise, _]| {
            u32::from_le_bytes([encode_signed(code, float(value), float(gain), noise); 4])
        });
    }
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
    let noise = "vec4(quad_noise(noise_key(x.x, x.y, x.z), x.w - x.x % 4u)[x.x % 4u])";
    assert_twins(&format!("upper_noise({noise}).x"), &inputs, |input| draws(input)[0]);
    assert_twins(&format!("lower_noise({noise}).x"), &inputs, |input| draws(input)[1]);
}
