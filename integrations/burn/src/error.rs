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
    #[error(
        "`with_lr_scale` or `with_muon` got {factor}, but a factor must be finite and at least 0"
    )]
    LrScale { factor: f64 },
    #[error(
        "`with_muon` has the exception {part:?}, which is in no parameter's path; tied parameters have only their first path"
    )]
    UnknownException { part: String },
    #[error(
        "none of the gradients is for a parameter of this module, so the step would train nothing; compute the loss with this very module and not an earlier copy, or leave the step out"
    )]
    NoGradients,
    #[error("there is no average, because `ema_decay` is not set")]
    NoAverage,
    #[error(
        "parameter {path:?} needs {wanted}, but the loaded checkpoint holds {saved}; to start it afresh, `forget` its path"
    )]
    Misfit { path: String, saved: String, wanted: String },
    #[error(
        "the loaded checkpoint holds several parameters with the path {path:?} and this shape, and none with this id; load the module from Burn's record, which keeps ids, or `forget` the path to start it afresh"
    )]
    Ambiguous { path: String },
    #[error("the loaded checkpoint has neither parameter {path:?} nor any other of this module")]
    OtherModule { path: String },
    #[error(
        "parameter {path:?} is not in the loaded checkpoint, and may be its {saved:?}, which this module lacks; give it the saved path or, if it is new, `forget` that one"
    )]
    MaybeRenamed { path: String, saved: String },
    #[error(
        "the checkpoint holds the weights of {path:?}, which a load cannot put into your module; set them from `Checkpoint::read_weights`, then call `load_with` with `Weights::None`"
    )]
    SavedWeights { path: String },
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
