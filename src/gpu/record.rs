//! Builds what a step needs on the device, keeps it while nothing changes, and records the step.

use rustc_hash::FxHashMap;

use super::backend::{ALIGNMENT, OnGpu};
use super::batch::{Dispatch, batch};
use super::faults;
use super::pipelines::{DISPATCH_BYTES, dispatch};
use super::plan::{Site, plan};
use super::range::BufferRange;
use super::shader::{CONTROL_THREADS, Shader};
use super::table::{SETTINGS_BYTES, plan_table, settings_table};
use super::variant::Pass;
use crate::error::Result;
use crate::optimizer::engine::Setup;

/// The size of the shader's `Totals`.
const PARTIAL_BYTES: u64 = 12;

/// The counts of [`Variant::bindings`](super::variant::Variant::bindings), and the ranges.
type Bindings = ([u32; 2], Vec<Option<BufferRange>>);

#[derive(Debug)]
struct Launch {
    pipeline: wgpu::ComputePipeline,
    data: wgpu::BindGroup,
    table_offset: u32,
    workgroups: u32,
}

/// Everything that depends on which tensors take part and where they are.
#[derive(Debug)]
pub(super) struct Program {
    table: wgpu::Buffer,
    partials: wgpu::Buffer,
    partial_count: u32,
    measure_tables: wgpu::BindGroup,
    update_tables: wgpu::BindGroup,
    measures: Vec<Launch>,
    decide: wgpu::ComputePipeline,
    prepare: wgpu::ComputePipeline,
    updates: Vec<Launch>,
    /// Kept for the next program: gradients that move mostly stay in the same buffers.
    data: FxHashMap<Bindings, wgpu::BindGroup>,
}

impl Program {
    pub fn dispatches(&self) -> usize {
        self.measures.len() + 2 + self.updates.len()
    }

    pub fn bytes(&self) -> u64 {
        self.table.size() + self.partials.size()
    }
}

impl OnGpu {
    fn build_program(&self, setup: &Setup) -> Result<Program> {
        let (gpu, options) = (&self.gpu, &setup.description.options);
        let plan = plan(gpu, setup, &self.homes)?;
        let (mut planned, mut seats) = (Vec::new(), Vec::new());
        if options.measures() {
            let measure = |site: &Site| {
                (site.variant.pass == Pass::Update).then(|| site.variant.measure(gpu.shape))
            };
            seats.push(batch(gpu, &plan.sites, measure, &mut planned));
        }
        seats.push(batch(gpu, &plan.sites, |site| Some(site.variant), &mut planned));
        let layout = plan_table(gpu, setup, &self.name_hashes, &plan, &planned, &seats)?;
        let table = gpu.constant("fusestep plan", &layout.words)?;

        let partial_bytes = PARTIAL_BYTES * u64::from(layout.partials.max(1));
        gpu.check_fits("the partial sums of the gradient norm", partial_bytes)?;
        let reusable = self
            .program
            .as_ref()
            .map(|old| &old.partials)
            .filter(|old| old.size() >= partial_bytes);
        let partials = reusable.cloned().unwrap_or_else(|| {
            gpu.storage("fusestep partial sums", partial_bytes, wgpu::BufferUsages::empty())
        });
        let (dispatch, loss_scale) =
            (BufferRange::new(&table, 0, DISPATCH_BYTES), BufferRange::new(&self.control, 0, 16));
        let tables = |written| [written, table.as_entire_buffer_binding(), dispatch.binding()];
        let measure_tables = tables(partials.as_entire_buffer_binding());
        let mut program = Program {
            measure_tables: gpu.bind_group(
                &gpu.pipelines.measure_tables,
                measure_tables.into_iter().chain([loss_scale.binding()]),
            ),
            update_tables: gpu.bind_group(
                &gpu.pipelines.update_tables,
                tables(self.control.as_entire_buffer_binding()),
            ),
            table,
            partials,
            partial_count: layout.partials,
            measures: Vec::new(),
            decide: gpu.pipeline(Shader::decide(options))?,
            prepare: gpu.pipeline(Shader::Prepare)?,
            updates: Vec::new(),
            data: FxHashMap::default(),
        };

        for (Dispatch { variant, bindings }, (table_offset, workgroups)) in
            planned.into_iter().zip(layout.dispatches)
        {
            let bindings = (variant.bindings(), bindings);
            let known = self.program.as_ref().and_then(|old| old.data.get(&bindings));
            let data = known.cloned().unwrap_or_else(|| self.bind_data(&bindings));
            program.data.insert(bindings, data.clone());
            let pipeline = gpu.pipeline(Shader::Chunked(variant))?;
            let launches = match variant.pass {
                Pass::Measure => &mut program.measures,
                Pass::Update | Pass::Idle => &mut program.updates,
            };
            launches.push(Launch { pipeline, data, table_offset, workgroups });
        }
        Ok(program)
    }

    /// Slots that no site takes get parts of the placeholder, which overlap nothing.
    fn bind_data(&self, (counts, ranges): &Bindings) -> wgpu::BindGroup {
        let placeholder = |index| wgpu::BufferBinding {
            buffer: &self.placeholder,
            offset: index as u64 * ALIGNMENT,
            size: wgpu::BufferSize::new(ALIGNMENT),
        };
        let buffers = ranges.iter().enumerate().map(|(index, range)| {
            range.as_ref().map_or_else(|| placeholder(index), BufferRange::binding)
        });
        self.gpu.bind_group(&self.gpu.data_layout(*counts), buffers)
    }

    fn bind_settings(&self, setup: &Setup, program: &Program) -> Result<wgpu::BindGroup> {
        let words = settings_table(&setup.description, program.partial_count);
        self.gpu.check_fits("the table of groups", size_of_val(&words[..]) as u64)?;
        let settings = self.gpu.constant("fusestep settings", &words)?;
        let ranges = [
            BufferRange::whole(&self.control),
            BufferRange::new(&settings, 0, SETTINGS_BYTES),
            BufferRange::whole(&program.partials),
            BufferRange::whole(&program.table),
            BufferRange::new(&settings, SETTINGS_BYTES, settings.size() - SETTINGS_BYTES),
        ];
        Ok(self
            .gpu
            .bind_group(&self.gpu.pipelines.prepare, ranges.iter().map(BufferRange::binding)))
    }

    /// Rebuilds what is out of date. All checks happen here, before anything is recorded.
    pub(super) fn refresh(&mut self, setup: &Setup) -> Result<(&Program, &wgpu::BindGroup)> {
        let device = &self.gpu.device;
        if self.program_is_stale {
            self.program = Some(faults::guarded_now(device, "the plan of a step", || {
                self.build_program(setup)
            })?);
            (self.program_is_stale, self.settings) = (false, None);
        }
        let program = self.program.as_ref().expect("a new optimizer's program is stale");
        let settings = match self.settings.take() {
            Some(settings) => settings,
            None => faults::guarded_now(device, "the settings of a step", || {
                self.bind_settings(setup, program)
            })?,
        };
        Ok((program, self.settings.insert(settings)))
    }

    pub(super) fn record(
        &mut self,
        setup: &Setup,
        encoder: &mut wgpu::CommandEncoder,
    ) -> Result<()> {
        let (program, settings) = self.refresh(setup)?;
        let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor {
            label: Some("fusestep"),
            timestamp_writes: None,
        });
        launch_all(&mut pass, &program.measure_tables, &program.measures);
        pass.set_bind_group(0, settings, &[]);
        pass.set_pipeline(&program.decide);
        dispatch(&mut pass, 1);
        pass.set_pipeline(&program.prepare);
        dispatch(&mut pass, (setup.description.tensors.len() as u32).div_ceil(CONTROL_THREADS));
        launch_all(&mut pass, &program.update_tables, &program.updates);
        Ok(())
    }
}

fn launch_all(pass: &mut wgpu::ComputePass, tables: &wgpu::BindGroup, launches: &[Launch]) {
    for launch in launches {
        pass.set_pipeline(&launch.pipeline);
        pass.set_bind_group(0, tables, &[launch.table_offset]);
        pass.set_bind_group(1, &launch.data, &[]);
        dispatch(pass, launch.workgroups);
    }
}
