//! The ceiling's kernels on a wgpu device.

use std::fmt::Write;

use anyhow::{Result, bail};
use fusestep::{Gpu, wgpu};
use wgpu::BufferUsages as Usage;
use wgpu::util::DeviceExt;

use super::{BLOCK, COPY_BYTES, Ceiling, Pass, Traffic, gb_per_s, noise};
use crate::bench::submit::{self, bind, buffer, complete, pipeline};

const SHADER: &str = include_str!("../../../../../shaders/ceiling.wgsl");
/// Threads in a workgroup, and units for each thread.
const HARDWARE_SHAPES: &[(u64, u64)] = &[(64, 1), (128, 1), (256, 1), (128, 4), (256, 4), (64, 8)];
const SOFTWARE_SHAPES: &[(u64, u64)] = &[(8, 32), (8, 512), (32, 64), (256, 16)];
const MAX_WORKGROUPS: u64 = 65535;

struct Launch {
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    workgroups: u64,
}

pub struct Kernels {
    gpu: Gpu,
    kernels: Vec<(String, Vec<Launch>)>,
}

/// Returns wgpu's errors, which would otherwise be panics.
fn scoped<T>(gpu: &Gpu, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let [outer, inner] = [wgpu::ErrorFilter::Validation, wgpu::ErrorFilter::OutOfMemory]
        .map(|filter| gpu.device().push_error_scope(filter));
    let result = work();
    match [inner.pop(), outer.pop()].into_iter().find_map(pollster::block_on) {
        Some(error) => bail!("cannot set up the ceiling's kernels: {error}"),
        None => result,
    }
}

fn with_contents(gpu: &Gpu, contents: &[u8], usage: Usage) -> wgpu::Buffer {
    gpu.device().create_buffer_init(&wgpu::util::BufferInitDescriptor {
        label: None,
        contents,
        usage,
    })
}

fn random_buffer(gpu: &Gpu, size: u64) -> Result<wgpu::Buffer> {
    let noise = with_contents(gpu, &noise(), Usage::COPY_SRC);
    let filled = buffer(gpu, size, Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST);
    complete(gpu, |encoder| {
        for at in (0..size).step_by(noise.size() as usize) {
            encoder.copy_buffer_to_buffer(&noise, 0, &filled, at, noise.size().min(size - at));
        }
        Ok(())
    })?;
    Ok(filled)
}

/// The type of `bytes` of an array, and how many units share it if they are less than a word.
fn word_type(bytes_in_block: u64, unit: u64) -> (&'static str, u64) {
    match bytes_in_block * unit / BLOCK {
        16 => ("vec4u", 1),
        8 => ("vec2u", 1),
        _ => ("u32", 4 * BLOCK / (bytes_in_block * unit)),
    }
}

/// The bindings, `Unit`, `load` and `store` that the shader expects, for units of `unit` elements.
fn declarations(traffic: &Traffic, unit: u64) -> Result<String> {
    let grads = word_type(traffic.arrays.grads, unit).0;
    let [mut bindings, mut fields, mut loads, mut stores] = [const { String::new() }; 4];
    for (n, &bytes) in (2..).zip(&traffic.arrays.updated) {
        let (word, shared) = word_type(bytes, unit);
        writeln!(
            bindings,
            "@group(0) @binding({n}) var<storage, read_write> a{n}: array<{word}>;"
        )?;
        writeln!(fields, "x{n}: {word},")?;
        let (owner, place) = match shared {
            1 => (String::new(), format!("a{n}[unit.at]")),
            _ => (format!("if unit.at % {shared}u == 0u"), format!("a{n}[unit.at / {shared}u]")),
        };
        let key = if word == "u32" { "x".into() } else { format!("dot(x, {word}(1u))") };
        writeln!(
            loads,
            "if ARRAYS >= {n}u {{ {owner} {{ let x = {place}; unit.x{n} = x; if !UPDATES {{ unit.key += {key}; }} }} }}"
        )?;
        writeln!(stores, "{owner} {{ {place} = unit.x{n} + unit.key; }}")?;
    }
    Ok(format!(
        "@group(0) @binding(1) var<storage> grads: array<{grads}>;
        {bindings}
        struct Unit {{ at: u32, key: u32, {fields} }}
        fn load(at: u32) -> Unit {{
            var unit: Unit;
            unit.at = at;
            let read = grads[at];
            {loads}
            unit.key += dot(read, {grads}(1u));
            return unit;
        }}
        fn store(unit: Unit) {{ {stores} }}"
    ))
}

/// For each window, the shader's `Work` and its count of units.
fn work(gpu: &Gpu, traffic: &Traffic, window: u64, unit: u64) -> Vec<(wgpu::Buffer, u64)> {
    let strip = strip(traffic, unit);
    let in_window = |part: std::ops::Range<u64>| {
        let mut units = (part.end - part.start).div_ceil(unit);
        let (mut words, mut covered) = (vec![0], 0);
        if traffic.mask.is_some() {
            for run in traffic.visible(part) {
                covered = covered.max(run.start / unit);
                for _ in 0..run.end.div_ceil(unit).saturating_sub(covered).div_ceil(strip) {
                    words.push(covered.min((window / unit).saturating_sub(strip)) as u32);
                    covered += strip;
                }
            }
            units = (words.len() as u64 - 1) * strip;
        }
        words[0] = units as u32;
        // A binding cannot hold an empty array.
        words.push(0);
        (with_contents(gpu, bytemuck::cast_slice(&words), Usage::STORAGE), units)
    };
    traffic.parts(window).map(in_window).collect()
}

/// How many consecutive units one entry in the list of visible ones stands for: a row's worth
/// where rows are whole units.
fn strip(traffic: &Traffic, unit: u64) -> u64 {
    match &traffic.mask {
        Some(mask) if mask.row_len.is_multiple_of(unit) && mask.row_len <= 1 << 16 => {
            mask.row_len / unit
        }
        _ => 1,
    }
}

impl Kernels {
    pub fn new(gpu: &Gpu, traffic: &Traffic) -> Result<Self> {
        let limits = gpu.device().limits();
        let binding = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
        let widest = traffic.block_bytes().max().expect("there are gradients");
        let window = traffic.window(binding / widest * BLOCK, BLOCK);
        let allocate = |block| scoped(gpu, || random_buffer(gpu, window / BLOCK * block));
        let arrays = traffic.block_bytes().map(allocate).collect::<Result<Vec<_>>>()?;
        let shapes = if gpu.is_software() { SOFTWARE_SHAPES } else { HARDWARE_SHAPES };
        // Every load of the widest array is 16 bytes.
        let unit = 16 * BLOCK / widest;
        let (masked, strip) = (traffic.mask.is_some(), strip(traffic, unit));
        let declarations = declarations(traffic, unit)?;
        let work = scoped(gpu, || Ok(work(gpu, traffic, window, unit)))?;

        let kernel = |&(threads, rounds): &(u64, u64)| {
            let mut launches = Vec::new();
            // A software adapter waits for each load, so it gains nothing from overlapping them.
            let overlaps = rounds >= 4 && !gpu.is_software();
            for Pass { arrays: count, updates } in traffic.passes() {
                let constants = format!(
                    "const THREADS = {threads}u; const ROUNDS = {rounds}u; const STRIP = {strip}u;
                    const MASKED = {masked}; const UPDATES = {updates}; const OVERLAPS = {overlaps};
                    const ARRAYS = {count}u;"
                );
                let pipeline = pipeline(gpu, &[SHADER, &declarations, &constants].concat());
                for (work, units) in &work {
                    let buffers = std::iter::once(work).chain(&arrays);
                    launches.push(Launch {
                        bindings: bind(
                            gpu,
                            &pipeline,
                            buffers.map(wgpu::Buffer::as_entire_binding),
                        ),
                        pipeline: pipeline.clone(),
                        workgroups: units.div_ceil(threads * rounds).max(1),
                    });
                }
            }
            (format!("{threads} threads, {rounds} times {unit} elements each"), launches)
        };
        let kernels = scoped(gpu, || Ok(shapes.iter().map(kernel).collect()))?;
        let ceiling = Self { gpu: gpu.clone(), kernels };
        // Some drivers compile a pipeline on its first use, so one workgroup of each runs now.
        for kernel in 0..shapes.len() {
            ceiling.run(kernel, 1, |_| 1)?;
        }
        Ok(ceiling)
    }

    /// Like a step, each repeat is a pass of its own.
    fn run(&self, kernel: usize, repeats: u32, workgroups: impl Fn(&Launch) -> u64) -> Result<f64> {
        let times = submit::time(&self.gpu, repeats, None, |encoder| {
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for launch in &self.kernels[kernel].1 {
                let (count, rows) =
                    (workgroups(launch), workgroups(launch).div_ceil(MAX_WORKGROUPS));
                pass.set_pipeline(&launch.pipeline);
                pass.set_bind_group(0, &launch.bindings, &[]);
                pass.dispatch_workgroups(count.div_ceil(rows) as u32, rows as u32, 1);
            }
            Ok(())
        })?;
        Ok(times.run_ms)
    }
}

impl Ceiling for Kernels {
    fn names(&self) -> Vec<String> {
        self.kernels.iter().map(|(name, _)| name.clone()).collect()
    }

    fn time(&mut self, kernel: usize, repeats: u32) -> Result<f64> {
        self.run(kernel, repeats, |launch| launch.workgroups)
    }
}

pub fn copy_gb_per_s(gpu: &Gpu) -> Result<f64> {
    let size = COPY_BYTES.min(gpu.device().limits().max_buffer_size);
    let source = scoped(gpu, || random_buffer(gpu, size))?;
    let target = scoped(gpu, || random_buffer(gpu, size))?;
    gb_per_s(size, submit::MAX_REPEATS, |copies| {
        let times = submit::time(gpu, copies, None, |encoder| {
            encoder.copy_buffer_to_buffer(&source, 0, &target, 0, size);
            Ok(())
        })?;
        Ok(times.run_ms)
    })
}
