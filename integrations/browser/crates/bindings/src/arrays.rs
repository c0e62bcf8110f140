//! Copies JavaScript's arrays into the WebAssembly's memory. wasm-bindgen's own copy would end in a
//! trap if that memory ran out.

use js_sys::{Float32Array, Uint32Array};
use wasm_bindgen::prelude::*;

use crate::Result;

fn zeros<T: Clone + Default>(len: u32) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values
        .try_reserve_exact(len as usize)
        .map_err(|_| JsError::new(&format!("out of memory for a copy of {len} values")))?;
    values.resize(len as usize, T::default());
    Ok(values)
}

pub fn floats(array: &Float32Array) -> Result<Vec<f32>> {
    let mut values = zeros(array.length())?;
    array.copy_to(&mut values);
    Ok(values)
}

pub fn words(array: &Uint32Array) -> Result<Vec<u32>> {
    let mut values = zeros(array.length())?;
    array.copy_to(&mut values);
    Ok(values)
}
