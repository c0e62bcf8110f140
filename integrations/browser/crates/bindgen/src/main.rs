//! Does what `wasm-bindgen --target web` does. It shares the workspace's lock file, so the two
//! versions of wasm-bindgen, which must match exactly, cannot drift apart.

use anyhow::{Result, bail};
use wasm_bindgen_cli_support::Bindgen;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let (input, output, keeps_names) = match &arguments[..] {
        [input, output] => (input, output, false),
        [input, output, flag] if flag == "--keep-names" => (input, output, true),
        _ => bail!("usage: bindgen INPUT.wasm OUTPUT_FOLDER [--keep-names]"),
    };
    let mut bindgen = Bindgen::new();
    bindgen.input_path(input).web(true)?.typescript(true).remove_name_section(!keeps_names);
    bindgen.generate(output)
}
