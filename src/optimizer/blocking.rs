//! The blocking forms of the calls that wait.

use crate::error::{Error, Result};

pub(crate) fn cannot_block() -> Error {
    let cause = "a browser cannot wait for the GPU; use the call's `_async` form".into();
    Error::Device { what: "a blocking call".into(), cause }
}

/// Runs `future` to its end. A browser's thread cannot wait, so there it must be ready at once.
pub(crate) fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    if cfg!(target_family = "wasm") {
        let mut context = std::task::Context::from_waker(std::task::Waker::noop());
        let std::task::Poll::Ready(result) = std::pin::pin!(future).poll(&mut context) else {
            return Err(cannot_block());
        };
        return result;
    }
    pollster::block_on(future)
}
