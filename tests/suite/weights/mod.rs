//! Weights come from ordinary safetensors files, and go back to one. `tests/python/test_weights.py`
//! holds both ways to `transformers`.

mod exporting;
mod files;
mod loading;

use fusestep::half::{bf16, f16};
use fusestep::*;
use safetensors::Dtype;

use crate::checkpoints::editing::{Arrays, arrays, serialized};

/// Odd, and long enough for several pieces and more than one batch of them.
const LONG: usize = (1 << 21) + 3;
const SHAPES: [(&str, &[usize]); 4] =
    [("layer.weight", &[3, 32]), ("layer.bias", &[37]), ("scalar", &[]), ("empty", &[0, 4])];
const MASTER: Precision = Precision { master_weights: true, ..Precision::BF16 };
const F16: Precision = Precision { params: Format::F16, ..Precision::BF16 };

fn describe(precision: Precision, shapes: &[(&str, &[usize])]) -> Description {
    let group = Group::new(AdamW { lr: 0.01, ..AdamW::default() }).precision(precision);
    let mut description = Description::new(group);
    for &(name, shape) in shapes {
        description.add_tensor(Tensor::new(name, shape));
    }
    description
}

fn id<B: Backend>(optimizer: &Optimizer<B>, name: &str) -> TensorId {
    optimizer.description().tensors().find(|(_, tensor)| tensor.name == name).unwrap().0
}

/// The same for a name and a length, with all the digits of an f32.
fn values(name: &str, shape: &[usize]) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(crc32fast::hash(name.as_bytes()).into());
    (0..shape.iter().product()).map(|_: usize| random.f32() - 0.5).collect()
}

fn encoded(dtype: Dtype, values: &[f32]) -> Vec<u8> {
    let each = values.iter();
    match dtype {
        Dtype::F64 => each.flat_map(|&x| f64::from(x).to_le_bytes()).collect(),
        Dtype::F32 => bytemuck::cast_slice(values).into(),
        Dtype::BF16 => each.flat_map(|&x| bf16::from_f32(x).to_le_bytes()).collect(),
        Dtype::F16 => each.flat_map(|&x| f16::from_f32(x).to_le_bytes()).collect(),
        _ => panic!("the tests do not encode {dtype}"),
    }
}

fn model(dtype: Dtype, shapes: &[(&str, &[usize])]) -> Arrays {
    let array = |&(name, shape): &(&str, &[usize])| {
        (name.into(), (dtype, shape.into(), encoded(dtype, &values(name, shape))))
    };
    shapes.iter().map(array).collect()
}

fn file(arrays: &Arrays) -> WeightsFile<'static> {
    WeightsFile::from_bytes(serialized(arrays, None)).unwrap()
}

fn checkpoint<B: Backend>(optimizer: &Optimizer<B>) -> Vec<u8> {
    let mut bytes = Vec::new();
    optimizer.save_to(&mut bytes, Weights::Owned).unwrap();
    bytes
}

/// An export, as the `safetensors` crate reads it.
fn exported<B: Backend>(optimizer: &Optimizer<B>, options: ExportOptions) -> Result<Arrays> {
    let mut bytes = Vec::new();
    optimizer.export_weights_to(&mut bytes, options).map(|()| arrays(&bytes))
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, cause: &str) {
    let error = outcome.err().unwrap_or_else(|| panic!("no error mentions {cause}"));
    assert!(error.to_string().contains(cause), "{error} does not mention {cause}");
}
