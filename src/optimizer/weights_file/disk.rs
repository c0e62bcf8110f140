//! Weights at a path: a file, the index of several shards, or the folder that holds either.

use std::collections::BTreeMap;
use std::io;
use std::path::{Component, Path, PathBuf};

use super::export::ExportOptions;
use super::file::{WeightsFile, invalid, read_header};
use crate::error::Result;
use crate::files::header::{check_text_size, impostor};
use crate::files::open::{OpenFile, read_failed};
use crate::files::replace::replace;
use crate::files::source::Source;
use crate::optimizer::engine::Backend;
use crate::optimizer::handle::Optimizer;

const USUAL_FILE: &str = "model.safetensors";
const USUAL_INDEX: &str = "model.safetensors.index.json";

/// The `model.safetensors.index.json` of a model that is stored in several files.
#[derive(serde::Deserialize)]
struct Index {
    /// For each tensor, the name of its file.
    weight_map: BTreeMap<String, String>,
}

impl WeightsFile<'static> {
    /// Opens a safetensors file, the `.json` index of a sharded model, or the folder that holds
    /// either. The files stay open, so an export to the same path does not disturb them. If one is
    /// rewritten in place, reading it fails.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let path = if path.is_dir() { &model_in(path)? } else { path };
        if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
            return open_shards(path);
        }
        Self::whole(OpenFile::new(path)?, format_args!("{path:?}: "))
    }
}

fn model_in(folder: &Path) -> Result<PathBuf> {
    // This is the order in which `transformers` looks.
    let usual = [USUAL_FILE, USUAL_INDEX].map(|name| folder.join(name));
    if let Some(path) = usual.into_iter().find(|path| path.symlink_metadata().is_ok()) {
        return Ok(path);
    }
    let list = || folder.read_dir()?.map(|entry| Ok(entry?.file_name())).collect();
    let names: io::Result<Vec<_>> = list();
    let names = names.map_err(|cause| read_failed(folder, cause))?;
    for ending in [".safetensors.index.json", ".safetensors"] {
        // macOS leaves a hidden twin beside each file on foreign disks.
        let is_model = |name: &str| name.ends_with(ending) && !name.starts_with('.');
        let mut found = names.iter().filter(|name| is_model(&name.to_string_lossy()));
        match (found.next(), found.next()) {
            (Some(only), None) => return Ok(folder.join(only)),
            (Some(one), Some(other)) => {
                return Err(invalid(format!(
                    "{folder:?} holds both {one:?} and {other:?}; name one"
                )));
            }
            _ => {}
        }
    }
    Err(invalid(format!("{folder:?} is a folder without a safetensors file")))
}

fn read_index(path: &Path) -> Result<Index> {
    let (file, mut buffer) = (OpenFile::new(path)?, Vec::new());
    check_text_size("index", file.size())?;
    let text = file.read(0..file.size(), &mut buffer)?;
    serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)).map_err(
        |error| {
            let other =
                format!("it is not the index of a sharded model, as JSON in UTF-8: {error}");
            invalid(format!("{path:?}: {}", impostor(text).unwrap_or(&other)))
        },
    )
}

fn open_shards(index_path: &Path) -> Result<WeightsFile<'static>> {
    let Index { weight_map } = read_index(index_path)?;
    let mut shard_names: Vec<_> = weight_map.values().collect();
    shard_names.sort_unstable();
    shard_names.dedup();
    let (mut shards, mut tensors) = (Vec::<Box<dyn Source>>::new(), Vec::new());
    for (shard, &name) in shard_names.iter().enumerate() {
        // An index that was downloaded must not draw other files of the user's into an export.
        let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(name).components().all(stays_inside) {
            return Err(invalid(format!(
                "{index_path:?}: its shard {name:?} is outside its folder"
            )));
        }
        let path = index_path.with_file_name(name);
        let source = OpenFile::new(&path)?;
        let mut held = read_header(&source, shard, format_args!("{path:?}: "))?;
        // A tensor that is stored twice counts where the index puts it.
        held.retain(|tensor| weight_map.get(tensor.name()).is_none_or(|home| home == name));
        tensors.extend(held);
        shards.push(Box::new(source));
    }
    let file = WeightsFile::new(shards, tensors)?;
    match weight_map.iter().find(|(tensor, _)| file.find(tensor).is_none()) {
        None => Ok(file),
        Some((tensor, shard)) => Err(invalid(format!(
            "{index_path:?}: its shard {shard:?} lacks the tensor {tensor:?}, which the index puts there"
        ))),
    }
}

impl<B: Backend> Optimizer<B> {
    /// [`load_weights_from`](Self::load_weights_from) the safetensors file, index or folder at `path`.
    pub fn load_weights(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.load_weights_from(&WeightsFile::open(path)?)
    }

    /// Writes the weights, or their average, as an ordinary safetensors file. If `path` is a folder,
    /// that is its `model.safetensors`. Whatever happens meanwhile, it holds the previous file or
    /// the new one. Submit recorded steps first.
    pub fn export_weights(&self, path: impl AsRef<Path>, options: ExportOptions) -> Result<()> {
        let path = path.as_ref();
        let path = if path.is_dir() { &path.join(USUAL_FILE) } else { path };
        replace(path, |file| self.export_weights_to(file, options))
    }
}
