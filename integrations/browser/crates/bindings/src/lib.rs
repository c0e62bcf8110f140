//! The core's calls, in the forms that cross into JavaScript. Their only caller is the package's
//! TypeScript, which checks the types of arguments and lets no two calls overlap.
//!
//! Options come as JSON, so that the core's own serde forms give their names, defaults and checks.
//! Tensors go by their names, and groups by their numbers.
#![cfg(target_family = "wasm")]

mod arrays;
mod buffers;
mod description;
mod files;
mod json;
mod optimizer;
mod report;
mod transfer;

use wasm_bindgen::prelude::*;

type Result<T, E = JsError> = std::result::Result<T, E>;

/// A panic would end in a trap, which says nothing of its cause.
#[wasm_bindgen(start)]
fn throw_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        wasm_bindgen::throw_str(&format!("fusestep has a bug, and {panic}"))
    }));
}
