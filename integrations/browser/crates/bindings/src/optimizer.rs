//! The optimizer, its step, and the calls that change its settings and its tensors.

use std::cell::OnceCell;

use fusestep::{Description, Gpu, GpuOptimizer, GroupId, TensorId, wgpu};
use js_sys::{Float32Array, Uint32Array};
use wasm_bindgen::prelude::*;

use crate::description::{self, ParsedGroup, find, find_all, find_group};
use crate::report::Names;
use crate::{Result, arrays, json};

#[wasm_bindgen]
pub struct Core {
    pub(crate) optimizer: GpuOptimizer,
    /// Reports share these until tensors come, go or change their names.
    pub(crate) names: OnceCell<Names>,
}

/// Asks `src/scope.ts` for an adapter, and gets the stand-in for the caller's device.
fn open_stand_in() -> impl Future<Output = Result<Gpu>> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
    let adapter = instance.request_adapter(&Default::default());
    async {
        let (device, queue) = adapter.await?.request_device(&Default::default()).await?;
        Ok(Gpu::from_device(&device, &queue)?)
    }
}

#[wasm_bindgen]
impl Core {
    /// This is not an `async fn`, because it must ask for its adapter before it returns.
    #[wasm_bindgen(unchecked_return_type = "Promise<Core>")]
    pub fn create(
        groups: Vec<ParsedGroup>,
        tensors: Vec<String>,
        options: &str,
    ) -> Result<js_sys::Promise> {
        let mut groups = groups.into_iter().map(|ParsedGroup(group)| group);
        let first = groups.next().ok_or_else(|| JsError::new("`groups` needs a first group"))?;
        let mut description = Description::new(first);
        description.options = description::parse_options(options)?;
        for group in groups {
            description.add_group(group);
        }
        for tensor in description::parse_tensors(&tensors)? {
            description.add_tensor(tensor);
        }
        let gpu = open_stand_in();
        Ok(wasm_bindgen_futures::future_to_promise(async move {
            let created = GpuOptimizer::new_async(&gpu.await?, description).await;
            let optimizer = created.map_err(JsError::from)?;
            Ok(Self { names: OnceCell::new(), optimizer }.into())
        }))
    }

    pub(crate) fn id(&self, name: &str) -> Result<TensorId> {
        find(self.optimizer.description(), name)
    }

    pub(crate) fn ids(&self, names: &[String]) -> Result<Vec<TensorId>> {
        find_all(self.optimizer.description(), names)
    }

    fn group_id(&self, number: usize) -> Result<GroupId> {
        find_group(self.optimizer.description(), number)
    }

    /// The caller's encoder if one is on loan, and otherwise a new one.
    pub(crate) fn encoder(&self) -> wgpu::CommandEncoder {
        self.optimizer.gpu().device().create_command_encoder(&Default::default())
    }

    pub fn step(&mut self) -> Result<()> {
        Ok(self.optimizer.step()?)
    }

    pub fn record(&mut self) -> Result<()> {
        let mut encoder = self.encoder();
        Ok(self.optimizer.record(&mut encoder)?)
    }

    pub fn dispatches(&mut self) -> Result<usize> {
        Ok(self.optimizer.dispatches()?)
    }

    pub fn held_bytes(&self) -> f64 {
        self.optimizer.held_bytes() as f64
    }

    pub fn description(&self) -> Result<String> {
        description::write(self.optimizer.description())
    }

    pub fn options(&self) -> Result<String> {
        json::write(&self.optimizer.description().options)
    }

    pub fn rule(&self, group: usize) -> Result<String> {
        json::write(&self.optimizer.description().group(self.group_id(group)?)?.rule)
    }

    pub fn set_rule(&mut self, group: usize, parsed: ParsedGroup) -> Result<()> {
        Ok(self.optimizer.set_rule(self.group_id(group)?, parsed.0.rule)?)
    }

    pub fn set_lr(&mut self, group: usize, lr: f64) -> Result<()> {
        Ok(self.optimizer.set_lr(self.group_id(group)?, lr)?)
    }

    /// Whether these options need [`set_options_async`](Self::set_options_async) to be checked.
    pub fn changes_schedule(&self, options: &str) -> Result<bool> {
        let schedule = description::parse_options(options)?.schedule;
        Ok(schedule != self.optimizer.description().options.schedule)
    }

    pub fn set_options(&mut self, options: &str) -> Result<()> {
        Ok(self.optimizer.set_options(description::parse_options(options)?)?)
    }

    pub async fn set_options_async(&mut self, options: String) -> Result<()> {
        Ok(self.optimizer.set_options_async(description::parse_options(&options)?).await?)
    }

    pub async fn restart_schedule(&mut self) -> Result<()> {
        Ok(self.optimizer.restart_schedule_async().await?)
    }

    pub fn set_frozen(&mut self, name: &str, frozen: bool) -> Result<()> {
        Ok(self.optimizer.set_frozen(self.id(name)?, frozen)?)
    }

    pub fn set_lr_scale(&mut self, name: &str, factor: f32) -> Result<()> {
        Ok(self.optimizer.set_lr_scale(self.id(name)?, factor)?)
    }

    pub fn set_column_rates(&mut self, name: &str, factors: Option<Float32Array>) -> Result<()> {
        let factors = factors.as_ref().map(arrays::floats).transpose()?;
        Ok(self.optimizer.set_column_rates(self.id(name)?, factors.as_deref())?)
    }

    pub fn write_mask(&mut self, name: &str, visible: Option<Uint32Array>) -> Result<()> {
        let visible = visible.as_ref().map(arrays::words).transpose()?;
        Ok(self.optimizer.write_mask(self.id(name)?, visible.as_deref())?)
    }

    pub fn swap_in_average(&mut self) -> Result<()> {
        Ok(self.optimizer.swap_in_average()?)
    }

    pub fn swap_in_evaluation_weights(&mut self) -> Result<()> {
        Ok(self.optimizer.swap_in_evaluation_weights()?)
    }

    pub fn swap_back(&mut self) -> Result<()> {
        Ok(self.optimizer.swap_back()?)
    }

    pub fn add_tensors(&mut self, tensors: Vec<String>) -> Result<()> {
        self.optimizer.add_tensors(description::parse_tensors(&tensors)?)?;
        self.names.take();
        Ok(())
    }

    pub fn remove_tensors(&mut self, tensors: Vec<String>) -> Result<()> {
        self.optimizer.remove_tensors(&self.ids(&tensors)?)?;
        self.names.take();
        Ok(())
    }

    pub fn rename_tensors(&mut self, old: Vec<String>, new: Vec<String>) -> Result<()> {
        let pairs: Vec<_> = self.ids(&old)?.into_iter().zip(new).collect();
        self.optimizer.rename_tensors(&pairs)?;
        self.names.take();
        Ok(())
    }

    pub fn add_group(&mut self, group: ParsedGroup) -> Result<usize> {
        Ok(self.optimizer.add_group(group.0)?.number())
    }

    pub fn remove_group(&mut self, number: usize) -> Result<()> {
        Ok(self.optimizer.remove_group(self.group_id(number)?)?)
    }

    pub fn replace_group(&mut self, number: usize, group: ParsedGroup) -> Result<()> {
        Ok(self.optimizer.replace_group(self.group_id(number)?, group.0)?)
    }
}
