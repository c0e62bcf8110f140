//! The tensor sizes of real models: built in, or from the header of a safetensors file.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::workload::Workload;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Reads the header alone, so the file's size does not matter.
pub fn read(path: &Path) -> Result<Workload> {
    // Opening a pipe could wait for ever.
    let stat = path.metadata()?;
    ensure!(stat.is_file(), "it is not a regular file");
    let mut file = BufReader::new(File::open(path)?);
    let mut length = [0; 8];
    file.read_exact(&mut length).context("it is too short to be a safetensors file")?;
    let header_bytes = u64::from_le_bytes(length);
    let rest = stat.len().saturating_sub(8);
    ensure!(
        header_bytes <= rest.min(MAX_HEADER_BYTES),
        "it is not a safetensors file: it claims a header of {header_bytes} bytes"
    );
    let header: Metadata = serde_json::from_reader(file.take(header_bytes))
        .context("its safetensors header is invalid")?;
    let (claimed, held) = (header.data_len() as u64, rest - header_bytes);
    ensure!(claimed == held, "its header claims {claimed} bytes of tensors, but it holds {held}");

    let names = header.offset_keys();
    let sizes = names
        .iter()
        .filter_map(|name| header.info(name))
        .filter(|info| matches!(info.dtype, Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64))
        .map(|info| (1, info.shape.iter().product::<usize>() as u64));
    // Most such files have the same name, so their folder tells them apart.
    let name: PathBuf = path.iter().skip(path.iter().count().saturating_sub(2)).collect();
    Workload::new(name.display().to_string(), sizes.collect())
}

/// The trainable tensors of a model, in the order of its layers.
pub fn built_in(name: &str) -> Option<Vec<(u64, u64)>> {
    let sizes = match name {
        "gpt2" => gpt2(),
        "resnet18" => resnet18(),
        "minilm" => minilm(),
        _ => return None,
    };
    Some(sizes.into_iter().map(|elements| (1, elements)).collect())
}

fn linear(inputs: u64, outputs: u64) -> [u64; 2] {
    [inputs * outputs, outputs]
}

fn gpt2() -> Vec<u64> {
    let width = 768;
    let norm = [width; 2];
    let attention = [norm, linear(width, 3 * width), linear(width, width)];
    let perceptron = [norm, linear(width, 4 * width), linear(4 * width, width)];
    let layers = [attention, perceptron].concat().concat().repeat(12);
    [&[50257 * width, 1024 * width][..], &layers, &norm].concat()
}

/// all-MiniLM-L6-v2.
fn minilm() -> Vec<u64> {
    let width = 384;
    let (norm, square) = ([width; 2], linear(width, width));
    let embeddings = [30522 * width, 512 * width, 2 * width];
    let attention = [square, square, square, square, norm].concat();
    let perceptron = [linear(width, 4 * width), linear(4 * width, width), norm].concat();
    [&embeddings[..], &norm, &[attention, perceptron].concat().repeat(6), &square].concat()
}

fn resnet18() -> Vec<u64> {
    // A convolution, then the weights and biases of its batch norm.
    let convolution =
        |inputs, outputs, side: u64| [inputs * outputs * side * side, outputs, outputs];
    let mut sizes = convolution(3, 64, 7).to_vec();
    for (inputs, width) in [(64, 64), (64, 128), (128, 256), (256, 512)] {
        sizes.extend(convolution(inputs, width, 3));
        sizes.extend(convolution(width, width, 3));
        if inputs != width {
            sizes.extend(convolution(inputs, width, 1));
        }
        sizes.extend(convolution(width, width, 3).repeat(2));
    }
    sizes.extend(linear(512, 1000));
    sizes
}
