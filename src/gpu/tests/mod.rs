//! Tests that need the backend's private parts.

mod codecs;
mod planted;
mod shaders;
mod tables;

use std::sync::LazyLock;

use crate::error::Result;
use crate::gpu::backend::GpuOptimizer;
use crate::gpu::device::Gpu;
use crate::model::description::Description;
use crate::model::group::GroupId;
use crate::model::options::StepOptions;
use crate::model::tensor::Tensor;
use crate::rules::adam::Adam;

/// Without an adapter the test fails.
pub(super) fn gpu() -> &'static Gpu {
    static GPU: LazyLock<Gpu> = LazyLock::new(|| Gpu::open().unwrap());
    &GPU
}

/// A step allocates only to rebuild its program or its settings, and either gives a new bind group.
#[test]
fn an_unchanged_step_allocates_nothing() {
    let mut description = Description::new(Adam::default());
    description.options.max_grad_norm = Some(1.0);
    let id = description.add_tensor(Tensor::new("w", [3]));
    let mut optimizer = GpuOptimizer::new(gpu(), description).unwrap();
    let mut step_after = |change: &dyn Fn(&mut GpuOptimizer) -> Result<()>| {
        change(&mut optimizer).unwrap();
        optimizer.step().unwrap();
        optimizer.backend.settings.clone().unwrap()
    };
    let first = step_after(&|_| Ok(()));
    let options = StepOptions { max_grad_norm: Some(1.0), ..StepOptions::default() };
    assert_eq!(first, step_after(&|optimizer| optimizer.write_grads(id, &[1.0; 3])));
    assert_eq!(first, step_after(&|optimizer| optimizer.set_options(options)));
    assert_eq!(first, step_after(&|optimizer| optimizer.set_frozen(id, false)));
    assert_eq!(first, step_after(&|optimizer| optimizer.set_rule(GroupId(0), Adam::default())));
    assert_ne!(first, step_after(&|optimizer| optimizer.set_lr(GroupId(0), 0.5)));
}
