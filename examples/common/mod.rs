//! What the examples that fit a picture share.

// No example uses all of it.
#![allow(dead_code)]

pub mod kernels;
pub mod picture;

use indicatif::{ProgressBar, ProgressStyle};

/// A bar on the terminal that counts up to `len`.
pub fn progress(label: &str, len: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix:9} {bar:30} {pos}/{len}  {msg}");
    ProgressBar::new(len)
        .with_style(style.expect("the template is valid"))
        .with_prefix(label.to_owned())
}
