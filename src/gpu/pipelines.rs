//! Bind group layouts, and pipelines built when they are first needed.

use std::sync::{Mutex, PoisonError};

use rustc_hash::FxHashMap;

use super::device::Gpu;
use super::faults;
use super::shader::Shader;
use super::variant::Pass;
use crate::error::Result;

/// The bytes bound for the shader's `Dispatch`.
pub(super) const DISPATCH_BYTES: u64 = 16;

#[derive(Clone, Copy)]
enum Slot {
    Read,
    Write,
    Uniform,
    DynamicUniform,
}

/// Layouts are explicit, because a derived one drops whatever a variant does not use.
#[derive(Debug)]
pub(super) struct Pipelines {
    /// Control, the plan, and the dispatch's place in it.
    pub update_tables: wgpu::BindGroupLayout,
    /// The same with the partial sums in place of control, and then the loss scale.
    pub measure_tables: wgpu::BindGroupLayout,
    /// The tensors' buffers, by how many are read-only and how many writable.
    data: Mutex<FxHashMap<[u32; 2], wgpu::BindGroupLayout>>,
    /// Control, the settings, the partial sums, the plan and the groups.
    pub prepare: wgpu::BindGroupLayout,
    /// Control, the job, the origins, the source and the target.
    pub gather: wgpu::BindGroupLayout,
    built: Mutex<FxHashMap<Shader, wgpu::ComputePipeline>>,
    /// Text to replace in every shader, to show that checks notice a fault.
    #[cfg(test)]
    pub planted: std::sync::OnceLock<(&'static str, &'static str)>,
}

fn layout(device: &wgpu::Device, slots: &[Slot]) -> wgpu::BindGroupLayout {
    let entry = |(binding, &slot)| {
        let ty = match slot {
            Slot::Read => wgpu::BufferBindingType::Storage { read_only: true },
            Slot::Write => wgpu::BufferBindingType::Storage { read_only: false },
            Slot::Uniform | Slot::DynamicUniform => wgpu::BufferBindingType::Uniform,
        };
        let has_dynamic_offset = matches!(slot, Slot::DynamicUniform);
        let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset, min_binding_size: None };
        wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty,
            count: None,
        }
    };
    let entries: Vec<_> = (0..).zip(slots).map(entry).collect();
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: Some("fusestep"),
        entries: &entries,
    })
}

impl Pipelines {
    pub fn new(device: &wgpu::Device) -> Self {
        use Slot::{DynamicUniform, Read, Uniform, Write};
        Self {
            update_tables: layout(device, &[Write, Read, DynamicUniform]),
            measure_tables: layout(device, &[Write, Read, DynamicUniform, Uniform]),
            data: Mutex::default(),
            prepare: layout(device, &[Write, Uniform, Read, Read, Read]),
            gather: layout(device, &[Write, Read, Read, Read, Write]),
            built: Mutex::default(),
            #[cfg(test)]
            planted: Default::default(),
        }
    }
}

impl Gpu {
    pub(super) fn data_layout(&self, [reads, writes]: [u32; 2]) -> wgpu::BindGroupLayout {
        let mut known = self.pipelines.data.lock().unwrap_or_else(PoisonError::into_inner);
        let slots =
            || [vec![Slot::Read; reads as usize], vec![Slot::Write; writes as usize]].concat();
        known.entry([reads, writes]).or_insert_with(|| layout(&self.device, &slots())).clone()
    }

    pub(super) fn pipeline(&self, shader: Shader) -> Result<wgpu::ComputePipeline> {
        let mut built = self.pipelines.built.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pipeline) = built.get(&shader) {
            return Ok(pipeline.clone());
        }
        let pipeline = faults::guarded_now(&self.device, "a pipeline", || Ok(self.build(shader)))?;
        built.insert(shader, pipeline.clone());
        Ok(pipeline)
    }

    fn build(&self, shader: Shader) -> wgpu::ComputePipeline {
        let Pipelines { measure_tables, update_tables, prepare, gather, .. } = &*self.pipelines;
        let bind_group_layouts = match shader {
            Shader::Decide { .. } | Shader::Prepare => &[Some(prepare)][..],
            Shader::Gather => &[Some(gather)],
            Shader::Chunked(variant) => &[
                Some(if variant.pass == Pass::Measure { measure_tables } else { update_tables }),
                Some(&self.data_layout(variant.bindings())),
            ],
        };
        let label = Some(shader.entry_point());
        let layout = self.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts,
            immediate_size: 0,
        });
        let source = shader.source();
        #[cfg(test)]
        let source = self
            .pipelines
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

    pub(super) fn bind_group<'a>(
        &self,
        layout: &wgpu::BindGroupLayout,
        buffers: impl IntoIterator<Item = wgpu::BufferBinding<'a>>,
    ) -> wgpu::BindGroup {
        let entry = |(binding, buffer)| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(buffer),
        };
        let entries: Vec<_> = (0..).zip(buffers).map(entry).collect();
        self.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: Some("fusestep"),
            layout,
            entries: &entries,
        })
    }
}

/// Dispatches at least `workgroups`, in two dimensions where one is too short.
pub(super) fn dispatch(pass: &mut wgpu::ComputePass, workgroups: u32) {
    let height = workgroups.div_ceil(65535).max(1);
    pass.dispatch_workgroups(workgroups.div_ceil(height), height, 1);
}
