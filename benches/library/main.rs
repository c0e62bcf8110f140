//! Benchmarks through the library, for what `fusestep bench` does not reach. All use AdamW.
//!
//! `gpu` stands for the most capable adapter, which is a software one if there is no other.

mod borrowed;
mod changing;
mod step;
mod support;
mod transfer;

use std::time::Duration;

use criterion::Criterion;
use fusestep::{CpuOptimizer, Gpu, GpuOptimizer};

use support::Suite;

fn main() {
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();

    let on_cpu = |description| CpuOptimizer::new(description).unwrap();
    let mut suite = Suite::new(&mut criterion, "cpu");
    step::owned(&mut suite, &on_cpu);
    step::vanishing_state(&mut suite);
    borrowed::slices(&mut suite);
    transfer::start_up(&mut suite, &on_cpu);
    transfer::copies(&mut suite, &on_cpu);
    changing::one_by_one(&mut suite, &on_cpu);
    drop(suite);

    let on_gpu = |description| GpuOptimizer::new(support::gpu(), description).unwrap();
    let with_new_pipelines = |description| {
        let gpu = Gpu::from_device(support::gpu().device(), support::gpu().queue()).unwrap();
        GpuOptimizer::new(&gpu, description).unwrap()
    };
    let mut suite = Suite::new(&mut criterion, "gpu");
    step::owned(&mut suite, &on_gpu);
    borrowed::buffers(&mut suite);
    borrowed::recording(&mut suite);
    transfer::start_up(&mut suite, &with_new_pipelines);
    transfer::copies(&mut suite, &on_gpu);
    changing::one_by_one(&mut suite, &on_gpu);
    drop(suite);
    criterion.final_summary();
}
