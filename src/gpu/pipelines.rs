//! Bind group layouts and pipelines, each built when it is first needed.

use std::sync::{Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;

/// How a kernel binds one buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Access {
    Read,
    Write,
    Uniform,
    DynamicUniform,
}

use Access::{DynamicUniform, Read, Uniform, Write};

use super::faults;
use super::range::BufferRange;
use super::shader::Shader;
use super::variant::{Pass, Variant};
use crate::error::Result;

/// Control, the settings, the partial sums, the plan's tensors, the groups, the whole plan, and the
/// copy of the loss scale.
pub(super) const CONTROL: [Access; 7] = [Write, Uniform, Read, Read, Read, Read, Write];
/// Control, the job, the origins, the source and the target.
pub(super) const GATHER: [Access; 5] = [Write, Read, Read, Read, Write];
/// Control, the folds, and a buffer of pools.
pub(super) const FOLD: [Access; 3] = [Write, Read, Write];
/// The job, two sources and two targets.
pub(super) const CONVERT: [Access; 5] = [Read, Read, Read, Write, Write];
/// The job, the matrices and the partial sums.
pub(super) const NORMALIZE: [Access; 3] = [DynamicUniform, Write, Write];
/// The job, both factors and the result.
pub(super) const MULTIPLY: [Access; 4] = [DynamicUniform, Read, Read, Write];

impl Variant {
    /// Its first bind group: control or the partial sums, the plan, the dispatch's place in it, and
    /// then the loss scale for measuring, or the scratch memory for a rule that iterates.
    pub(super) fn tables(&self) -> &'static [Access] {
        let tables: &[_] = match (self.pass, self.config.statistics) {
            (Pass::Measure, _) => return &[Write, Read, DynamicUniform, Uniform],
            (_, false) => &[Write, Read, DynamicUniform, Write],
            // No binding may be left for each chunk's sums, so they go to the end of the plan.
            (_, true) => &[Write, Write, DynamicUniform, Write],
        };
        &tables[..3 + usize::from(self.config.iterates())]
    }

    /// Its second bind group, with the tensors' buffers.
    pub(super) fn data(&self) -> Vec<Access> {
        let [reads, writes] = self.bindings().map(|count| count as usize);
        [vec![Read; reads], vec![Write; writes]].concat()
    }
}

#[derive(Debug)]
pub(super) struct Pipelines {
    device: wgpu::Device,
    /// Layouts are explicit, because a derived one drops whatever a variant does not use.
    layouts: Mutex<FxHashMap<Vec<Access>, wgpu::BindGroupLayout>>,
    built: Mutex<FxHashMap<Shader, wgpu::ComputePipeline>>,
    /// Text to replace in every shader, to show that checks notice a fault.
    #[cfg(test)]
    pub planted: std::sync::OnceLock<(&'static str, &'static str)>,
}

fn lock<T>(cache: &Mutex<T>) -> MutexGuard<'_, T> {
    cache.lock().unwrap_or_else(PoisonError::into_inner)
}

fn layout_entry((binding, &access): (u32, &Access)) -> wgpu::BindGroupLayoutEntry {
    let ty = match access {
        Read | Write => wgpu::BufferBindingType::Storage { read_only: access == Read },
        Uniform | DynamicUniform => wgpu::BufferBindingType::Uniform,
    };
    let ty = wgpu::BindingType::Buffer {
        ty,
        has_dynamic_offset: access == DynamicUniform,
        min_binding_size: None,
    };
    wgpu::BindGroupLayoutEntry { binding, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None }
}

impl Pipelines {
    pub fn new(device: &wgpu::Device) -> Self {
        Self {
            device: device.clone(),
            layouts: Mutex::default(),
            built: Mutex::default(),
            #[cfg(test)]
            planted: Default::default(),
        }
    }

    fn layout(&self, accesses: &[Access]) -> wgpu::BindGroupLayout {
        let mut layouts = lock(&self.layouts);
        if let Some(layout) = layouts.get(accesses) {
            return layout.clone();
        }
        let entries: Vec<_> = (0..).zip(accesses).map(layout_entry).collect();
        let descriptor =
            wgpu::BindGroupLayoutDescriptor { label: Some("fusestep"), entries: &entries };
        let layout = self.device.create_bind_group_layout(&descriptor);
        layouts.entry(accesses.to_vec()).or_insert(layout).clone()
    }

    pub fn bind(&self, accesses: &[Access], ranges: &[BufferRange]) -> wgpu::BindGroup {
        self.bind_for(&self.layout(accesses), ranges)
    }

    pub fn bind_for(
        &self,
        layout: &wgpu::BindGroupLayout,
        ranges: &[BufferRange],
    ) -> wgpu::BindGroup {
        let entry = |(binding, buffer)| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(buffer),
        };
        let entries: Vec<_> =
            (0..).zip(ranges.iter().map(BufferRange::binding)).map(entry).collect();
        self.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: Some("fusestep"),
            layout,
            entries: &entries,
        })
    }

    pub fn get(&self, shader: Shader) -> Result<wgpu::ComputePipeline> {
        let mut built = lock(&self.built);
        if let Some(pipeline) = built.get(&shader) {
            return Ok(pipeline.clone());
        }
        let pipeline = faults::guarded_now(&self.device, "a pipeline", || Ok(self.build(shader)))?;
        built.insert(shader, pipeline.clone());
        Ok(pipeline)
    }

    fn build(&self, shader: Shader) -> wgpu::ComputePipeline {
        let groups = match shader {
            Shader::Chunked(variant) => {
                vec![self.layout(variant.tables()), self.layout(&variant.data())]
            }
            Shader::Decide { .. }
            | Shader::Prepare(_)
            | Shader::Rescale(_)
            | Shader::Tally { .. } => {
                vec![self.layout(&CONTROL)]
            }
            Shader::Fold => vec![self.layout(&FOLD)],
            Shader::Gather => vec![self.layout(&GATHER)],
            Shader::Convert(_) => vec![self.layout(&CONVERT)],
            Shader::SumSquares | Shader::Divide => vec![self.layout(&NORMALIZE)],
            Shader::Multiply => vec![self.layout(&MULTIPLY)],
        };
        let label = Some(shader.entry_point());
        let layout = self.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &groups.iter().map(Some).collect::<Vec<_>>(),
            immediate_size: 0,
        });
        let source = shader.source();
        #[cfg(test)]
        let source = self
            .planted
            .get()
            .iter()
            .fold(source, |text, (right, wrong)| text.replace(right, wrong));
        let source = wgpu::ShaderSource::Wgsl(source.into());
        self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&layout),
            module: &self
                .device
                .create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
            entry_point: label,
            // Every kernel writes its workgroup memory before it reads it.
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        })
    }
}

/// At least `workgroups`, in two dimensions where one is too short.
pub(super) fn grid(workgroups: u32) -> [u32; 2] {
    let height = workgroups.div_ceil(65535).max(1);
    [workgroups.div_ceil(height), height]
}

pub(super) fn dispatch(pass: &mut wgpu::ComputePass, workgroups: u32) {
    let [width, height] = grid(workgroups);
    pass.dispatch_workgroups(width, height, 1);
}
