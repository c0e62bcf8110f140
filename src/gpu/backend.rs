//! What the GPU backend holds.

use std::collections::VecDeque;

use super::control::SharedBuffers;
use super::copy::Uploads;
use super::device::Gpu;
use super::faults;
use super::program::Program;
use super::range::BufferRange;
use super::store::{GpuHome, Store};
use crate::error::Result;
use crate::model::layout::Array;
use crate::model::tensor::Tensor;
use crate::optimizer::handle::Optimizer;
use crate::optimizer::run::Run;

/// An optimizer on a wgpu device.
pub type GpuOptimizer = Optimizer<OnGpu>;

/// The backend of [`GpuOptimizer`].
#[derive(Debug)]
pub struct OnGpu {
    pub(super) gpu: Gpu,
    pub(super) store: Store,
    pub(super) shared: SharedBuffers,
    /// Whether the caller has ever bound gradients, or said that there are none.
    pub(super) knows_grads: bool,
    /// Whether any recorded step had statistics on. The options may have changed since, and only
    /// the device knows which step ran last, so from then on every report copies them.
    pub(super) has_kept_statistics: bool,
    pub(super) program: Option<Program>,
    pub(super) program_is_stale: bool,
    pub(super) settings: Option<wgpu::BindGroup>,
    pub(super) uploads: Uploads,
    pub(super) in_flight: VecDeque<wgpu::SubmissionIndex>,
}

impl OnGpu {
    pub(super) fn new(gpu: &Gpu, tensors: usize) -> Result<Self> {
        let shared = faults::guarded_now(&gpu.device, "the step counts", || {
            SharedBuffers::new(gpu, tensors)
        })?;
        Ok(Self {
            gpu: gpu.clone(),
            store: Store::default(),
            shared,
            knows_grads: false,
            has_kept_statistics: false,
            program: None,
            program_is_stale: true,
            settings: None,
            uploads: Uploads::default(),
            in_flight: VecDeque::new(),
        })
    }

    /// Lets go of everything that refers to buffers which have been replaced.
    pub(super) fn forget_program(&mut self) {
        (self.program, self.settings, self.program_is_stale) = (None, None, true);
    }

    pub(super) fn set_mask(&mut self, home: &mut GpuHome, range: Option<BufferRange>) {
        self.program_is_stale |= home.mask != range;
        home.mask = range;
    }

    pub(super) fn check_lent(
        &self,
        tensor: &Tensor,
        what: &str,
        range: &BufferRange,
    ) -> Result<()> {
        if self.store.holds(&range.buffer) || range.buffer == self.shared.loss_scale {
            return Err(tensor
                .invalid(format!("the buffer given for its {what} belongs to this optimizer")));
        }
        range.check(tensor, what)
    }
}

/// The array's range if it is borrowed. It must be bound.
pub(super) fn lent(
    run: &Run<GpuHome>,
    position: usize,
    array: Array,
) -> Result<Option<&BufferRange>> {
    let tensor = &run.description.tensors[position];
    if !array.is_borrowed(tensor.storage) {
        return Ok(None);
    }
    let unbound =
        || tensor.invalid(format!("its {} are borrowed, and none are bound", array.label()));
    run.records[position].home.lent[array.index()].as_ref().map(Some).ok_or_else(unbound)
}
