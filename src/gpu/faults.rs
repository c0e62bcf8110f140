//! Turns wgpu's failures into errors, without setting a handler on a device that may be shared.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::{Error, Result};
use crate::optimizer::blocking::block_on;

fn lost(cause: impl ToString) -> Error {
    Error::DeviceLost(cause.to_string())
}

/// The error for a buffer that could not be mapped. In a browser this is how a loss shows.
pub(super) fn unmappable(device: &wgpu::Device, cause: impl ToString) -> Error {
    if cfg!(target_family = "wasm") {
        return lost(cause);
    }
    let refused = || Error::Device { what: "a buffer mapping".into(), cause: cause.to_string() };
    check_alive(device).err().unwrap_or_else(refused)
}

/// Fails if the device is lost or destroyed. A browser cannot say at once, and passes.
///
/// A lost device swallows every error, and the one callback that tells of it may be the caller's.
/// So this makes an invalid request, which allocates nothing, and listens for the complaint.
pub(super) fn check_alive(device: &wgpu::Device) -> Result<()> {
    if cfg!(target_family = "wasm") {
        return Ok(());
    }
    let scope = device.push_error_scope(wgpu::ErrorFilter::Validation);
    drop(device.create_buffer(&wgpu::BufferDescriptor {
        label: Some("fusestep check for a lost device, invalid on purpose"),
        size: 0,
        usage: wgpu::BufferUsages::empty(),
        mapped_at_creation: false,
    }));
    let complaint = pollster::block_on(scope.pop());
    complaint.map(drop).ok_or_else(|| lost("it was destroyed, or its driver failed"))
}

/// wgpu panics in a few calls on a lost device.
fn caught<T>(what: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        Err(Error::Device { what: what.into(), cause: message.unwrap_or("wgpu panicked").into() })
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
    let result = caught(what, work);
    let alive = check_alive(device);
    // A failed allocation comes first: it causes validation errors wherever it is used.
    let verdicts = [inner.pop(), middle.pop(), outer.pop()];
    let what = what.to_owned();
    async move {
        // A loss would be the cause of any other error.
        alive?;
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
    let polled = poll_unchecked(device, how);
    check_alive(device).and(polled)
}

/// For a short-lived thread: wgpu never forgets one that has opened an error scope.
pub(super) fn poll_unchecked(device: &wgpu::Device, how: wgpu::PollType) -> Result<()> {
    let what = "a wait";
    let refused =
        |error: wgpu::PollError| Error::Device { what: what.into(), cause: error.to_string() };
    caught(what, || device.poll(how).map(drop).map_err(refused))
}
