//! Changes checkpoints as other programs would, following only the documented format.

use std::collections::{BTreeMap, HashMap};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

pub type Arrays = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

pub fn arrays(file: &[u8]) -> Arrays {
    let owned = |(key, view): (_, TensorView)| {
        (key, (view.dtype(), view.shape().to_vec(), view.data().to_vec()))
    };
    SafeTensors::deserialize(file).unwrap().tensors().into_iter().map(owned).collect()
}

/// Saves through the code that Python's `safetensors` uses, which has an order of its own.
pub fn serialized(arrays: &Arrays, metadata: Option<HashMap<String, String>>) -> Vec<u8> {
    let views = arrays.iter().map(|(key, (dtype, shape, bytes))| {
        (key, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    safetensors::serialize(views, metadata).unwrap()
}

/// The file after `edit`, as a faulty writer would leave it: with a good checksum.
pub fn edited(file: &[u8], edit: impl FnOnce(&mut Arrays)) -> Vec<u8> {
    let mut arrays = arrays(file);
    arrays.remove("checksum");
    edit(&mut arrays);
    let sums =
        arrays.iter().map(|(key, array)| crc32fast::hash(&[&array.2, key.as_bytes()].concat()));
    let checksum = sums.fold(0, u32::wrapping_add).to_le_bytes();
    arrays.insert("checksum".into(), (Dtype::U8, vec![4], checksum.into()));
    serialized(&arrays, None)
}

pub fn with_manifest(file: &[u8], edit: impl FnOnce(&mut Value)) -> Vec<u8> {
    edited(file, |arrays| {
        let (_, shape, text) = arrays.get_mut("manifest").unwrap();
        let mut manifest = serde_json::from_slice(text).unwrap();
        edit(&mut manifest);
        *text = manifest.to_string().into();
        *shape = vec![text.len()];
    })
}

/// The file with `value`, which has the size of one element, at `index` of the array `key`.
pub fn with_element(file: &[u8], key: &str, index: usize, value: &[u8]) -> Vec<u8> {
    edited(file, |arrays| {
        arrays.get_mut(key).unwrap().2[index * value.len()..][..value.len()].copy_from_slice(value);
    })
}
