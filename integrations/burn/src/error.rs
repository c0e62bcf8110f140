//! What can go wrong.

use burn::tensor::DType;
use burn::tensor::wgpu::WgpuInitError;
use cubecl::server::ServerError;

/// Why a call did nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its variant and fields")]
pub enum Error {
    #[error(
        "fusestep runs on Burn's wgpu backend, but the device is {device}; use `Device::wgpu`, or one of Burn's optimizers"
    )]
    NotWgpu { device: String },
    #[error(
        "Burn has already started this device and does not hand out its wgpu queue; call \
         `fusestep_burn::attach(&device)` before the first tensor operation, or `attach_setup` if \
         you started it through `Device::wgpu_options`"
    )]
    AlreadyStarted,
    #[error("cannot start the wgpu device: {0}")]
    Start(WgpuInitError),
    #[error("{name} is on {found}, but this optimizer is on {expected}")]
    OtherDevice { name: String, found: String, expected: String },
    #[error(
        "parameter {path:?} has a gradient, but is not on an autodiff device; call `train()` on the module"
    )]
    NoAutodiff { path: String },
    #[error("parameter {path:?} is {dtype:?}, but only F32, F16 and BF16 can be updated")]
    Dtype { path: String, dtype: DType },
    #[error("parameter {path:?} has the shape {weights:?}, but its gradient has {gradient:?}")]
    GradientShape { path: String, weights: Vec<usize>, gradient: Vec<usize> },
    #[error("parameters {first:?} and {second:?} share an id, but differ in shape or type")]
    TiedMismatch { first: String, second: String },
    #[error("parameter {path:?} needs {wanted}, but the optimizer holds {held}")]
    Changed { path: String, held: String, wanted: String },
    #[error("the loaded checkpoint has neither parameter {path:?} nor any other of this module")]
    OtherModule { path: String },
    #[error(
        "parameter {path:?} is not in the loaded checkpoint, and may be its {saved:?}, which this module lacks; give it the saved path or, if it is new, keep it frozen for the first step"
    )]
    MaybeRenamed { path: String, saved: String },
    #[error(
        "the checkpoint holds the weights of {path:?}, which a load cannot put into your module; set them from `Checkpoint::read_weights`, then call `load_with` with `Weights::None`"
    )]
    SavedWeights { path: String },
    #[error(
        "parameter {path:?} did not train in earlier steps, and cannot join a run that has `ema_decay` or a `schedule`; to hold it back, leave out its gradient instead of freezing it"
    )]
    LateParameter { path: String },
    #[error("Burn failed to compute the gradients; reading the loss or a gradient gives the cause")]
    FailedGradients,
    #[error("Burn's runtime failed: {0}")]
    Runtime(#[from] ServerError),
    #[error(transparent)]
    Core(#[from] fusestep::Error),
}

/// A step that was not taken, and the module with the values it had.
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct Refused<M> {
    /// The cause.
    pub error: Error,
    /// The module that was passed in.
    pub module: M,
}

impl<M> std::fmt::Debug for Refused<M> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.error.fmt(formatter)
    }
}
