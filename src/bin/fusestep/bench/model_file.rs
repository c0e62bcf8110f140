//! The shapes of a model's tensors, from the headers of its safetensors files.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::workload::Workload;

/// The format's own limit. An index lists less than a header does, so it gets the same.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Names and entries of tensors, in the order in which they are stored.
type Entries = Vec<(String, TensorInfo)>;

/// The `model.safetensors.index.json` of a model that is stored in several files.
#[derive(serde::Deserialize)]
struct Index {
    /// For each tensor, the name of its file.
    weight_map: BTreeMap<String, String>,
}

/// Takes a safetensors file, an index, or the folder that holds one. It reads headers alone, so
/// the size of the files does not matter.
pub fn read(path: &Path) -> Result<Workload> {
    let path = if path.is_dir() { only_model_in(path)? } else { path.to_owned() };
    let is_index = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    let entries = if is_index { read_shards(&path)? } else { read_header(&path)? };
    let (floats, others): (Entries, Entries) =
        entries.into_iter().partition(|(_, entry)| is_float(entry.dtype));
    // Most such files have the same name, so their folder tells them apart.
    let name: PathBuf = path.iter().skip(path.iter().count().saturating_sub(2)).collect();
    if let Some((example, entry)) = others.iter().max_by_key(|(_, entry)| elements(entry)) {
        let total: usize = others.iter().map(|(_, entry)| elements(entry)).sum();
        writeln!(
            io::stderr(),
            "{name:?}: left out what is not a float: {total} elements in {} of its tensors, the largest being {example:?} ({}).",
            others.len(),
            entry.dtype
        )?;
    }
    let shape = |entry: &TensorInfo| entry.shape.iter().map(|&size| size as u64).collect();
    let shapes = floats.iter().map(|(_, entry)| (1, shape(entry)));
    Workload::new(name.display().to_string(), shapes.collect())
}

/// Goes by the name, such as `F8_E4M3`, because the format keeps gaining narrow floats.
fn is_float(dtype: Dtype) -> bool {
    dtype == Dtype::BF16 || dtype.to_string().starts_with('F')
}

fn elements(entry: &TensorInfo) -> usize {
    entry.shape.iter().product()
}

fn only_model_in(folder: &Path) -> Result<PathBuf> {
    let names = folder.read_dir()?.map(|entry| Ok(entry?.file_name()));
    let names = names.collect::<Result<Vec<_>>>()?;
    for ending in [".safetensors.index.json", ".safetensors"] {
        // macOS leaves a hidden twin beside each file on foreign disks.
        let is_model = |name: &str| name.ends_with(ending) && !name.starts_with('.');
        let mut found = names.iter().filter(|name| is_model(&name.to_string_lossy()));
        match (found.next(), found.next()) {
            (Some(only), None) => return Ok(folder.join(only)),
            (Some(one), Some(other)) => bail!("it holds both {one:?} and {other:?}; name one"),
            _ => {}
        }
    }
    bail!("it is a folder without a safetensors file")
}

/// The file, and its size.
fn open(path: &Path) -> Result<(BufReader<File>, u64)> {
    // Opening a pipe could wait for ever.
    let stat = path.metadata()?;
    ensure!(stat.is_file(), "it is not a regular file");
    let mut file = BufReader::new(File::open(path)?);
    ensure!(
        !file.fill_buf()?.starts_with(b"version https://git-lfs"),
        "it is a Git LFS pointer in place of the real file; fetch that with `git lfs pull`"
    );
    Ok((file, stat.len()))
}

fn read_header(path: &Path) -> Result<Entries> {
    let (mut file, size) = open(path)?;
    let mut length = [0; 8];
    file.read_exact(&mut length).context("it is too short to be a safetensors file")?;
    let header_bytes = u64::from_le_bytes(length);
    let rest = size.saturating_sub(8);
    ensure!(
        header_bytes <= rest.min(MAX_HEADER_BYTES),
        "it is not a safetensors file: it claims a header of {header_bytes} bytes"
    );
    let header: Metadata = serde_json::from_reader(file.take(header_bytes))
        .context("its safetensors header is invalid")?;
    let (claimed, held) = (header.data_len() as u64, rest - header_bytes);
    ensure!(claimed == held, "its header claims {claimed} bytes of tensors, but it holds {held}");
    let entry = |name: String| header.info(&name).cloned().map(|entry| (name, entry));
    Ok(header.offset_keys().into_iter().filter_map(entry).collect())
}

fn read_shards(index_path: &Path) -> Result<Entries> {
    let (file, size) = open(index_path)?;
    ensure!(size <= MAX_HEADER_BYTES, "its {size} bytes are past the limit of {MAX_HEADER_BYTES}");
    let text = io::read_to_string(file).context("an index must be UTF-8 text")?;
    let Index { weight_map } = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .context("it is not the index of a sharded model")?;
    let mut listed = BTreeMap::<&str, Vec<&str>>::new();
    for (tensor, shard) in &weight_map {
        listed.entry(shard).or_default().push(tensor);
    }
    let mut entries = Entries::new();
    for (shard, tensors) in listed {
        let mut held = read_header(&index_path.with_file_name(shard))
            .with_context(|| format!("shard {shard:?}"))?;
        // A tensor that is stored twice counts where the index puts it.
        held.retain(|(name, _)| weight_map.get(name).is_none_or(|home| home == shard));
        let names: HashSet<_> = held.iter().map(|(name, _)| &name[..]).collect();
        if let Some(missing) = tensors.iter().find(|tensor| !names.contains(*tensor)) {
            bail!("shard {shard:?} lacks the tensor {missing:?}, which the index puts there");
        }
        entries.extend(held);
    }
    Ok(entries)
}
