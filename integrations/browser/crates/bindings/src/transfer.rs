//! Reads and writes tensors as f32.

use fusestep::State;
use js_sys::{Array, Float32Array};
use wasm_bindgen::prelude::*;

use crate::optimizer::Core;
use crate::{Result, arrays};

fn to_js(tensors: Vec<Vec<f32>>) -> Vec<Float32Array> {
    tensors.into_iter().map(|values| Float32Array::from(&values[..])).collect()
}

#[wasm_bindgen]
impl Core {
    pub async fn read_weights(&self, names: Vec<String>) -> Result<Vec<Float32Array>> {
        Ok(to_js(self.optimizer.read_weights_async(&self.ids(&names)?).await?))
    }

    pub async fn read_grads(&self, names: Vec<String>) -> Result<Vec<Float32Array>> {
        Ok(to_js(self.optimizer.read_grads_async(&self.ids(&names)?).await?))
    }

    pub async fn read_average(&self, names: Vec<String>) -> Result<Vec<Float32Array>> {
        Ok(to_js(self.optimizer.read_average_async(&self.ids(&names)?).await?))
    }

    /// For each tensor its step count, and pairs of an array's name and its values.
    pub async fn read_state(&self, names: Vec<String>) -> Result<Vec<Array>> {
        let pair = |(name, values): (String, Vec<f32>)| {
            Array::of2(&name.into(), &Float32Array::from(&values[..]))
        };
        let state = |State { step, arrays }| {
            Array::of2(&step.into(), &arrays.into_iter().map(pair).collect::<Array>())
        };
        Ok(self
            .optimizer
            .read_state_async(&self.ids(&names)?)
            .await?
            .into_iter()
            .map(state)
            .collect())
    }

    pub fn write_weights(&mut self, name: &str, values: &Float32Array) -> Result<()> {
        Ok(self.optimizer.write_weights(self.id(name)?, &arrays::floats(values)?)?)
    }

    pub fn write_grads(&mut self, name: &str, values: &Float32Array) -> Result<()> {
        Ok(self.optimizer.write_grads(self.id(name)?, &arrays::floats(values)?)?)
    }

    pub fn write_average(&mut self, name: &str, values: &Float32Array) -> Result<()> {
        Ok(self.optimizer.write_average(self.id(name)?, &arrays::floats(values)?)?)
    }

    pub fn write_state(
        &mut self,
        name: &str,
        step: u32,
        array_names: Vec<String>,
        values: Vec<Float32Array>,
    ) -> Result<()> {
        let mut state = State { step, ..State::default() };
        for (array, values) in array_names.into_iter().zip(&values) {
            state.arrays.insert(array, arrays::floats(values)?);
        }
        Ok(self.optimizer.write_state(self.id(name)?, &state)?)
    }
}
