//! The shapes of a model's tensors, from the headers of its safetensors files.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use fusestep::{StoredTensor, WeightsFile};

use super::workload::Workload;

/// Takes a safetensors file, an index, or the folder that holds one. It reads headers alone, so
/// the size of the files does not matter.
pub fn read(path: &Path) -> Result<Workload> {
    let file = WeightsFile::open(path)?;
    let (floats, others): (Vec<&StoredTensor>, Vec<_>) =
        file.tensors().iter().partition(|tensor| tensor.is_float());
    // Most such files have the same name, so their folder tells them apart.
    let name: PathBuf = path.iter().skip(path.iter().count().saturating_sub(2)).collect();
    if let Some(largest) = others.iter().max_by_key(|tensor| tensor.elements()) {
        let total: u64 = others.iter().map(|tensor| tensor.elements()).sum();
        writeln!(
            io::stderr(),
            "{name:?}: left out what is not a float: {total} elements in {} of its tensors, the largest being {:?} ({}).",
            others.len(),
            largest.name(),
            largest.dtype()
        )?;
    }
    let shape = |tensor: &StoredTensor| tensor.shape().iter().map(|&size| size as u64).collect();
    Workload::new(name.display().to_string(), floats.iter().map(|one| (1, shape(one))).collect())
}
