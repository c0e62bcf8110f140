//! Minimises (w − 3)² from zero for a million weights, with the gradient computed on the GPU.
//!
//! ```sh
//! cargo run --release --example quadratic
//! ```

use anyhow::Result;
use fusestep::{Adam, Description, Gpu, GpuOptimizer, Momentum, Rule, Sgd, Tensor, wgpu};

const WEIGHTS: u32 = 1_000_000;
const STEPS: usize = 10;

const GRADIENT: &str = "
    @group(0) @binding(0) var<storage, read> weights: array<f32>;
    @group(0) @binding(1) var<storage, read_write> grads: array<f32>;

    @compute @workgroup_size(256)
    fn main(@builtin(global_invocation_id) id: vec3u) {
        if id.x < arrayLength(&weights) {
            grads[id.x] = 2.0 * (weights[id.x] - 3.0);
        }
    }
";

fn rules() -> [Rule; 3] {
    [
        Sgd { lr: 0.1, ..Sgd::default() }.into(),
        Momentum { lr: 0.1, beta: 0.9, ..Momentum::default() }.into(),
        Adam { lr: 0.3, ..Adam::default() }.into(),
    ]
}

fn minimise(gpu: &Gpu, rule: Rule) -> Result<Vec<f32>> {
    let mut description = Description::new(rule);
    let w = description.add_tensor(Tensor::new("w", [WEIGHTS as usize]));
    let mut optimizer = GpuOptimizer::new(gpu, description)?;

    let device = gpu.device();
    let gradient = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: Some("gradient"),
        layout: None,
        module: &device.create_shader_module(wgpu::ShaderModuleDescriptor {
            label: Some("gradient"),
            source: wgpu::ShaderSource::Wgsl(GRADIENT.into()),
        }),
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });
    // The tensor fits one binding, so each list holds one range.
    let (weights, grads) = (&optimizer.weight_ranges(w)?[0], &optimizer.grad_ranges(w)?[0]);
    let bindings = device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: Some("gradient"),
        layout: &gradient.get_bind_group_layout(0),
        entries: &[(0, weights), (1, grads)].map(|(binding, range)| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(range.binding()),
        }),
    });

    let mut encoder = device.create_command_encoder(&Default::default());
    for _ in 0..STEPS {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&gradient);
        pass.set_bind_group(0, &bindings, &[]);
        pass.dispatch_workgroups(WEIGHTS.div_ceil(256), 1, 1);
        drop(pass);
        optimizer.record(&mut encoder)?;
    }
    gpu.queue().submit([encoder.finish()]);
    Ok(optimizer.read_weights(w)?)
}

fn main() -> Result<()> {
    let gpu = Gpu::open()?;
    println!("{WEIGHTS} weights after {STEPS} steps on {}:", gpu.device().adapter_info().name);
    for rule in rules() {
        println!("{:<8}  lr {}  w = {:.6}", rule.name(), rule.lr(), minimise(&gpu, rule)?[0]);
    }
    Ok(())
}

#[test]
fn every_weight_reaches_the_known_value() -> Result<()> {
    let gpu = Gpu::open()?;
    for (rule, expected) in rules().into_iter().zip([2.677877, 2.078641, 2.771253]) {
        let weights = minimise(&gpu, rule)?;
        assert_eq!(weights.len(), WEIGHTS as usize);
        for weight in weights {
            assert!((weight - expected).abs() < 2e-6, "{}: {weight}", rule.name());
        }
    }
    Ok(())
}
