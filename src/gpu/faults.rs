//! Turns wgpu's failures into errors, without setting a handler on a device that may be shared.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::optimizer::block_on;
use crate::{Error, Result};

pub(super) fn lost(cause: impl ToString) -> Error {
    Error::DeviceLost(cause.to_string())
}

/// wgpu panics in a few calls on a lost device.
fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        Err(lost(message.unwrap_or("wgpu panicked")))
    })
}

/// Runs `work` at once, in error scopes. The future gives their verdict.
pub(super) fn guarded<T, W: FnOnce() -> Result<T>>(
    device: &wgpu::Device,
    what: &str,
    work: W,
) -> impl Future<Output = Result<T>> + use<T, W> {
    use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
    let [outer, middle, inner] =
        [Validation, Internal, OutOfMemory].map(|filter| device.push_error_scope(filter));
    let result = caught(work);
    // A failed allocation comes first: it causes validation errors wherever it is used.
    let verdicts = [inner.pop(), middle.pop(), outer.pop()];
    let what = what.to_owned();
    async move {
        for verdict in verdicts {
            match verdict.await {
                Some(wgpu::Error::OutOfMemory { .. }) => return Err(Error::OutOfMemory { what }),
                Some(error) => return Err(Error::Device { what, cause: error.to_string() }),
                None => {}
            }
        }
        result
    }
}

/// For calls that must not wait. A browser answers later, so there errors go to its console.
pub(super) fn guarded_now<T>(
    device: &wgpu::Device,
    what: &str,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    if cfg!(target_family = "wasm") { work() } else { block_on(guarded(device, what, work)) }
}

pub(super) fn poll(device: &wgpu::Device, how: wgpu::PollType) -> Result<()> {
    caught(|| device.poll(how).map(drop).map_err(lost))
}
