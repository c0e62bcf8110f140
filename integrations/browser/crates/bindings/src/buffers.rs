//! The caller's buffers on their way in, and the optimizer's on their way out.

use fusestep::{BufferRange, wgpu};
use js_sys::Array;
use wasm_bindgen::prelude::*;

use crate::Result;
use crate::optimizer::Core;

/// A buffer of the caller's, as wgpu knows it.
#[wasm_bindgen]
pub struct LentBuffer(wgpu::Buffer);

impl LentBuffer {
    fn range(&self, offset: f64, size: f64) -> BufferRange {
        BufferRange::new(&self.0, offset as u64, size as u64)
    }
}

pub fn to_js(buffer: &wgpu::Buffer) -> JsValue {
    buffer.as_webgpu().map_or(JsValue::UNDEFINED, |buffer| buffer.clone().into())
}

/// The buffer, the offset and the size.
fn range_to_js(range: &BufferRange) -> Array {
    Array::of3(&to_js(&range.buffer), &(range.offset as f64).into(), &(range.size as f64).into())
}

fn ranges_to_js(ranges: Vec<BufferRange>) -> Vec<Array> {
    ranges.iter().map(range_to_js).collect()
}

#[wasm_bindgen]
impl Core {
    /// The buffer that is on loan, which the stand-in device passes off as a new one.
    pub fn borrow_buffer(&self, size: f64, usage: u32) -> LentBuffer {
        let usage = wgpu::BufferUsages::from_internal_flags(
            wgpu::wgt::BufferUsagesWebGPU::from_bits_truncate(usage),
            wgpu::wgt::BufferUsagesWGPU::empty(),
        );
        let descriptor = wgpu::BufferDescriptor {
            label: None,
            size: size as u64,
            usage,
            mapped_at_creation: false,
        };
        LentBuffer(self.optimizer.gpu().device().create_buffer(&descriptor))
    }

    pub fn bind_weights(
        &mut self,
        name: &str,
        buffer: &LentBuffer,
        offset: f64,
        size: f64,
    ) -> Result<()> {
        Ok(self.optimizer.bind_weights(self.id(name)?, buffer.range(offset, size))?)
    }

    pub fn bind_grads(
        &mut self,
        name: &str,
        buffer: &LentBuffer,
        offset: f64,
        size: f64,
    ) -> Result<()> {
        Ok(self.optimizer.bind_grads(self.id(name)?, Some(buffer.range(offset, size)))?)
    }

    pub fn bind_mask(
        &mut self,
        name: &str,
        buffer: &LentBuffer,
        offset: f64,
        size: f64,
    ) -> Result<()> {
        Ok(self.optimizer.bind_mask(self.id(name)?, Some(buffer.range(offset, size)))?)
    }

    pub fn unbind_grads(&mut self, name: &str) -> Result<()> {
        Ok(self.optimizer.bind_grads(self.id(name)?, None)?)
    }

    pub fn set_aside(&mut self, name: &str) -> Result<()> {
        Ok(self.optimizer.set_aside(self.id(name)?)?)
    }

    pub async fn resize_rows(
        &mut self,
        names: Vec<String>,
        origins: &LentBuffer,
        offset: f64,
        size: f64,
    ) -> Result<()> {
        let (ids, origins) = (self.ids(&names)?, origins.range(offset, size));
        Ok(self.optimizer.resize_rows_async(&ids, &origins).await?)
    }

    pub fn weight_ranges(&self, name: &str) -> Result<Vec<Array>> {
        Ok(ranges_to_js(self.optimizer.weight_ranges(self.id(name)?)?))
    }

    pub fn grad_ranges(&self, name: &str) -> Result<Vec<Array>> {
        Ok(ranges_to_js(self.optimizer.grad_ranges(self.id(name)?)?))
    }

    pub fn average_ranges(&self, name: &str) -> Result<Vec<Array>> {
        Ok(ranges_to_js(self.optimizer.average_ranges(self.id(name)?)?))
    }

    pub fn loss_scale_range(&self) -> Array {
        range_to_js(&self.optimizer.loss_scale_range())
    }
}
