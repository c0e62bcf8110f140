//! What can go wrong.

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Unless the device itself failed or the error is
/// [`HalfLoaded`](Self::HalfLoaded), the call changed nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option is out of range, or cannot be combined with another.
    #[error("{owner}: `{option}` {problem}")]
    InvalidOption {
        /// The group or tensor that has the option.
        owner: String,
        /// The option's name.
        option: &'static str,
        /// What is wrong with it.
        problem: String,
    },
    /// Two tensors have one name, or one tensor is listed twice.
    #[error("tensor {tensor:?} is given twice")]
    DuplicateTensor {
        /// Its name.
        tensor: String,
    },
    /// The id of a tensor or group that was removed, or that belongs to another model.
    #[error("this optimizer has no such {kind}: it was removed, or its id is from another model")]
    UnknownId {
        /// "tensor" or "group".
        kind: &'static str,
    },
    /// A call that needs the training weights, while the average has taken their place.
    #[error("cannot {0} while the average is swapped in; call `swap_back` first")]
    AverageSwappedIn(&'static str),
    /// The same, while the evaluation weights have taken their place.
    #[error("cannot {0} while the evaluation weights are swapped in; call `swap_back` first")]
    EvaluationWeightsSwappedIn(&'static str),
    /// Data of the wrong length.
    #[error("tensor {tensor:?} needs {expected} {what}, but got {got}")]
    WrongLength {
        /// The tensor's name.
        tensor: String,
        /// What was counted.
        what: &'static str,
        /// The length that fits.
        expected: u64,
        /// The length given.
        got: u64,
    },
    /// Data, a buffer range or a request that does not suit the tensor.
    #[error("tensor {tensor:?}: {problem}")]
    InvalidTensor {
        /// The tensor's name.
        tensor: String,
        /// What is wrong, and how to mend it.
        problem: String,
    },
    /// Two borrowed ranges share bytes.
    #[error("the {first} and the {second} overlap in their buffer")]
    Overlap {
        /// One range, with its tensor's name.
        first: String,
        /// The other.
        second: String,
    },
    /// Input past one of the [`limits`](crate::limits), or one of the device's.
    #[error("{what} is past the limit of {limit}")]
    TooLarge {
        /// What is too large, and its size.
        what: String,
        /// The largest size allowed.
        limit: u64,
    },
    /// Memory could not be allocated.
    #[error("out of memory for {what}")]
    OutOfMemory {
        /// What the memory was for.
        what: String,
    },
    /// No adapter matches the request, or it would not open.
    #[error("no usable device: {0}")]
    NoDevice(String),
    /// The device was lost or destroyed. Continue from a checkpoint on a new one.
    #[error("the device is lost: {0}")]
    DeviceLost(String),
    /// The device refused an operation.
    #[error("the device refused {what}: {cause}")]
    Device {
        /// The operation.
        what: String,
        /// What wgpu said.
        cause: String,
    },
    /// A file or a writer failed.
    #[error("cannot {what}: {cause}")]
    Io {
        /// The operation, with its path.
        what: String,
        /// What the system said.
        cause: std::io::Error,
    },
    /// A checkpoint that is truncated, corrupted or malformed.
    #[error("unusable checkpoint: {0}")]
    InvalidCheckpoint(String),
    /// A checkpoint from a later release.
    #[error("the checkpoint has format version {version}, and this fusestep reads up to {known}")]
    NewerCheckpoint {
        /// The file's version.
        version: u32,
        /// The newest that this release reads.
        known: u32,
    },
    /// A sound checkpoint that does not suit the optimizer.
    #[error("cannot load the checkpoint: tensor {tensor:?} {problem}")]
    CheckpointMismatch {
        /// The tensor's name.
        tensor: String,
        /// How the two differ, and how to mend it.
        problem: String,
    },
    /// A file of weights, or an index of shards, that is damaged or holds what cannot be read.
    #[error("unusable weights file: {0}")]
    InvalidWeightsFile(String),
    /// A sound file of weights whose names, shapes or values do not suit the optimizer.
    #[error("cannot load the weights: {0}")]
    WeightsMismatch(String),
    /// A file was rewritten or became unreadable in the middle of a load, after it had passed
    /// every check. The optimizer refuses to step or save until it loads a checkpoint.
    #[error("the optimizer holds only part of a file; load a checkpoint, or make a new one: {0}")]
    HalfLoaded(String),
    /// A replay case that cannot be used.
    #[error("unusable case: {0}")]
    InvalidCase(String),
}
