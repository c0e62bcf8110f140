//! The dispatches of a step or a swap, with the tables and bind groups that they need.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::batch::{Dispatch, batch_sites};
use super::control::SharedBuffers;
use super::device::Gpu;
use super::muon::iterations::Iterations;
use super::parts::{Parts, parts_in_swap};
use super::pipelines::{Access, CONTROL, dispatch};
use super::plan::{Site, make_plan};
use super::pool::Folds;
use super::range::BufferRange;
use super::settings::{GROUPS_OFFSET, settings_table};
use super::shader::{CONTROL_THREADS, Shader};
use super::store::GpuHome;
use super::table::plan_table;
use super::variant::{Pass, Variant};
use crate::error::Result;
use crate::model::description::Description;
use crate::optimizer::run::{Run, Swap};

/// The size of the shader's `Totals`.
const PARTIAL_BYTES: u64 = 12;
/// The bytes bound for a [`DispatchEntry`](super::table::DispatchEntry).
const DISPATCH_BYTES: u64 = 16;

#[derive(Debug)]
struct Launch {
    pipeline: wgpu::ComputePipeline,
    tables: wgpu::BindGroup,
    data: wgpu::BindGroup,
    dispatch_offset: u32,
    workgroups: u32,
}

/// The kernels that work in chunks, for one choice of which tensors take part and where they are.
#[derive(Debug)]
struct Launches {
    table: wgpu::Buffer,
    partials: wgpu::Buffer,
    partial_count: u32,
    measures: Vec<Launch>,
    sums: Vec<Launch>,
    surveys: Vec<Launch>,
    updates: Vec<Launch>,
    /// For each batch of matrices, the launches before its iteration and those after it.
    around_iterations: Vec<[Vec<Launch>; 2]>,
    /// The next program takes these over if its batches are the same.
    iterations: Option<Arc<Iterations>>,
    /// Kept for the next program: gradients that move mostly stay in the same buffers.
    data: FxHashMap<(Vec<Access>, Vec<BufferRange>), wgpu::BindGroup>,
}

impl Launches {
    fn new(
        gpu: &Gpu,
        shared: &SharedBuffers,
        run: &Run<GpuHome>,
        parts: &Parts,
        old: Option<&Self>,
    ) -> Result<Self> {
        let plan = make_plan(gpu, run, parts);
        let (mut planned, mut seats) = (Vec::new(), Vec::new());
        if run.description.options.measures() {
            let measure = |site: &Site| {
                (site.variant.pass == Pass::Update).then(|| site.variant.measure(gpu.shape))
            };
            seats.push(batch_sites(gpu, &plan.sites, measure, &mut planned));
        }
        for before in [Variant::sum, Variant::survey] {
            if plan.sites.iter().any(|site| before(site.variant).is_some()) {
                seats.push(batch_sites(
                    gpu,
                    &plan.sites,
                    |site| before(site.variant),
                    &mut planned,
                ));
            }
        }
        let batches = &plan.batches.list;
        let mut iterations =
            old.and_then(|old| old.iterations.clone()).filter(|old| old.batches() == batches);
        if !batches.is_empty() {
            let start = |site: &Site| site.iteration.map(|_| site.variant.start());
            seats.push(batch_sites(gpu, &plan.sites, start, &mut planned));
            if iterations.is_none() {
                iterations = Some(Arc::new(Iterations::new(gpu, batches.clone())?));
            }
        }
        seats.push(batch_sites(gpu, &plan.sites, |site| Some(site.variant), &mut planned));
        let table = plan_table(gpu, run, parts, &plan, &planned, &seats)?;

        let partial_bytes = PARTIAL_BYTES * u64::from(table.partials.max(1));
        gpu.check_fits("the partial sums of the gradient norm", partial_bytes)?;
        let reusable =
            old.map(|old| old.partials.clone()).filter(|old| old.size() >= partial_bytes);
        let mut launches = Self {
            table: gpu.constant("fusestep plan", &table.words)?,
            partials: reusable.unwrap_or_else(|| {
                gpu.storage("fusestep partial sums", partial_bytes, wgpu::BufferUsages::empty())
            }),
            partial_count: table.partials,
            measures: Vec::new(),
            sums: Vec::new(),
            surveys: Vec::new(),
            updates: Vec::new(),
            around_iterations: batches.iter().map(|_| Default::default()).collect(),
            iterations,
            data: FxHashMap::default(),
        };
        let stride = (gpu.limits.min_uniform_buffer_offset_alignment as usize / 4).max(4);
        let mut words = vec![0; stride * table.dispatches.len()];
        for (words, entry) in words.chunks_mut(stride).zip(&table.dispatches) {
            words[..2].copy_from_slice(bytemuck::cast_slice(&[*entry]));
        }
        let dispatches = gpu.constant("fusestep dispatches", &words)?;

        let mut tables = FxHashMap::default();
        for (index, (Dispatch { variant, bindings, iteration }, entry)) in planned
            .into_iter()
            .zip(table.dispatches)
            .enumerate()
            .filter(|(_, (_, entry))| entry.chunks > 0)
        {
            let measures = variant.pass == Pass::Measure;
            let updates = variant.pass == Pass::Update;
            let scratch = launches.iterations.as_ref().zip(iteration).map(|(iterations, batch)| {
                iterations.slot(if updates { iterations.last_slot(batch) } else { 0 }).clone()
            });
            let tables = tables.entry((variant.tables(), scratch)).or_insert_with_key(
                |(accesses, scratch)| {
                    let ranges = [
                        BufferRange::whole(if measures {
                            &launches.partials
                        } else {
                            &shared.control
                        }),
                        BufferRange::whole(&launches.table),
                        BufferRange::new(&dispatches, 0, DISPATCH_BYTES),
                        BufferRange::whole(scratch.as_ref().unwrap_or(&shared.loss_scale)),
                    ];
                    gpu.pipelines.bind(accesses, &ranges[..accesses.len()])
                },
            );
            let ranges = bindings
                .into_iter()
                .enumerate()
                .map(|(slot, range)| range.unwrap_or_else(|| shared.placeholder(slot)));
            let key = (variant.data(), ranges.collect::<Vec<_>>());
            let known = launches.data.get(&key).or_else(|| old?.data.get(&key)).cloned();
            let data = known.unwrap_or_else(|| gpu.pipelines.bind(&key.0, &key.1));
            launches.data.insert(key, data.clone());
            let launch = Launch {
                pipeline: gpu.pipelines.get(Shader::Chunked(variant))?,
                tables: tables.clone(),
                data,
                dispatch_offset: (4 * stride * index) as u32,
                workgroups: entry.chunks,
            };
            match (iteration, variant.pass) {
                (Some(batch), _) => {
                    launches.around_iterations[batch][usize::from(updates)].push(launch)
                }
                (_, Pass::Measure) => launches.measures.push(launch),
                (_, Pass::Sum) => launches.sums.push(launch),
                (_, Pass::Survey) => launches.surveys.push(launch),
                _ => launches.updates.push(launch),
            }
        }
        Ok(launches)
    }
}

fn launch_all(pass: &mut wgpu::ComputePass, launches: &[Launch]) {
    for launch in launches {
        pass.set_pipeline(&launch.pipeline);
        pass.set_bind_group(0, &launch.tables, &[launch.dispatch_offset]);
        pass.set_bind_group(1, &launch.data, &[]);
        dispatch(pass, launch.workgroups);
    }
}

fn begin_pass(encoder: &mut wgpu::CommandEncoder) -> wgpu::ComputePass<'_> {
    encoder.begin_compute_pass(&wgpu::ComputePassDescriptor {
        label: Some("fusestep"),
        timestamp_writes: None,
    })
}

/// A whole step, apart from its numbers.
#[derive(Debug)]
pub(super) struct Program {
    launches: Launches,
    tensors: u32,
    decide: wgpu::ComputePipeline,
    /// One for each rule's maths.
    prepares: Vec<wgpu::ComputePipeline>,
    folds: Folds,
    /// One for each rule that has a factor on its rate.
    rescales: Vec<wgpu::ComputePipeline>,
    /// Adds up each tensor's statistics.
    tally: Option<wgpu::ComputePipeline>,
}

impl Program {
    pub fn new(
        gpu: &Gpu,
        shared: &SharedBuffers,
        run: &Run<GpuHome>,
        parts: &Parts,
        old: Option<&Self>,
    ) -> Result<Self> {
        let Description { options, tensors, .. } = &run.description;
        let mut rules = Vec::new();
        for neighbours in tensors.chunk_by(|a, b| a.group == b.group) {
            let rule = run.description.group_of(&neighbours[0]).rule.declaration();
            rules.extend((!rules.contains(&rule)).then_some(rule));
        }
        Ok(Self {
            launches: Launches::new(gpu, shared, run, parts, old.map(|old| &old.launches))?,
            tensors: tensors.len() as u32,
            decide: gpu.pipelines.get(Shader::decide(options))?,
            folds: Folds::new(gpu, shared, run, parts)?,
            rescales: rules
                .iter()
                .filter(|rule| rule.rate_factor.is_some())
                .map(|rule| gpu.pipelines.get(Shader::Rescale(rule)))
                .collect::<Result<_>>()?,
            prepares: rules
                .into_iter()
                .map(|rule| gpu.pipelines.get(Shader::Prepare(rule)))
                .collect::<Result<_>>()?,
            tally: options
                .statistics
                .then(|| gpu.pipelines.get(Shader::tally(gpu.shape)))
                .transpose()?,
        })
    }

    pub fn dispatches(&self) -> usize {
        let Launches { measures, sums, surveys, updates, around_iterations, iterations, .. } =
            &self.launches;
        let chunked = [measures, sums, surveys, updates]
            .into_iter()
            .chain(around_iterations.iter().flatten());
        let control =
            1 + self.prepares.len() + self.rescales.len() + usize::from(self.tally.is_some());
        let iterating = iterations.as_deref().map_or(0, Iterations::dispatches);
        chunked.map(Vec::len).sum::<usize>() + control + self.folds.dispatches() + iterating
    }

    pub fn bytes(&self) -> u64 {
        let Launches { table, partials, iterations, .. } = &self.launches;
        let scratch = iterations.as_deref().map_or(0, Iterations::bytes);
        table.size() + partials.size() + self.folds.bytes + scratch
    }

    /// The numbers of a step, in a buffer of their own.
    pub fn bind_settings(
        &self,
        gpu: &Gpu,
        shared: &SharedBuffers,
        description: &Description,
    ) -> Result<wgpu::BindGroup> {
        let words = settings_table(description, self.launches.partial_count);
        gpu.check_fits("the table of groups", size_of_val(&words[..]) as u64)?;
        let settings = gpu.constant("fusestep settings", &words)?;
        let ranges = [
            BufferRange::whole(&shared.control),
            BufferRange::new(&settings, 0, GROUPS_OFFSET),
            BufferRange::whole(&self.launches.partials),
            BufferRange::whole(&self.launches.table),
            BufferRange::new(&settings, GROUPS_OFFSET, settings.size() - GROUPS_OFFSET),
            BufferRange::whole(&self.launches.table),
            BufferRange::whole(&shared.loss_scale),
        ];
        Ok(gpu.pipelines.bind(&CONTROL, &ranges))
    }

    /// Measures, decides, reduces and updates.
    pub fn record(&self, settings: &wgpu::BindGroup, encoder: &mut wgpu::CommandEncoder) {
        let control = |pass: &mut wgpu::ComputePass, pipeline, workgroups| {
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, settings, &[]);
            dispatch(pass, workgroups);
        };
        let pass = &mut begin_pass(encoder);
        launch_all(pass, &self.launches.measures);
        control(pass, &self.decide, 1);
        for prepare in &self.prepares {
            control(pass, prepare, self.tensors.div_ceil(CONTROL_THREADS));
        }
        launch_all(pass, &self.launches.sums);
        self.folds.record(pass);
        launch_all(pass, &self.launches.surveys);
        for rescale in &self.rescales {
            control(pass, rescale, self.tensors);
        }
        launch_all(pass, &self.launches.updates);
        if let Some(iterations) = &self.launches.iterations {
            for (batch, [starts, updates]) in self.launches.around_iterations.iter().enumerate() {
                launch_all(pass, starts);
                iterations.record(pass, batch);
                launch_all(pass, updates);
            }
        }
        if let Some(tally) = &self.tally {
            control(pass, tally, self.tensors);
        }
    }
}

pub(super) fn record_swap(
    gpu: &Gpu,
    shared: &SharedBuffers,
    run: &Run<GpuHome>,
    swap: Swap,
    encoder: &mut wgpu::CommandEncoder,
) -> Result<()> {
    let launches = Launches::new(gpu, shared, run, &parts_in_swap(gpu, run, swap)?, None)?;
    launch_all(&mut begin_pass(encoder), &launches.updates);
    Ok(())
}
