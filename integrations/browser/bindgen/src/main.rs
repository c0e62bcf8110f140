//! Does what `wasm-bindgen --target web` does. It shares the page's lock file, so the two versions
//! of wasm-bindgen, which must match exactly, cannot drift apart.

use anyhow::{Result, bail};
use wasm_bindgen_cli_support::Bindgen;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [input, output] = &arguments[..] else { bail!("usage: bindgen INPUT.wasm OUTPUT_FOLDER") };
    Bindgen::new().input_path(input).web(true)?.omit_default_module_path(false).generate(output)
}
