//! Reports, which JavaScript maps itself because it is the one that submits them.

use std::rc::Rc;

use fusestep::{PendingReport, TensorId};
use wasm_bindgen::prelude::*;

use crate::optimizer::Core;
use crate::{Result, buffers, json};

/// Each tensor's id and name.
pub type Names = Rc<[(TensorId, String)]>;

#[wasm_bindgen]
pub struct RecordedReport {
    pending: PendingReport,
    names: Names,
}

#[wasm_bindgen]
impl Core {
    pub fn record_report(&self) -> Result<RecordedReport> {
        let tensors = self.optimizer.description().tensors();
        let list = || tensors.map(|(id, tensor)| (id, tensor.name.clone())).collect();
        let names = self.names.get_or_init(list).clone();
        Ok(RecordedReport { pending: self.optimizer.record_report(&mut self.encoder())?, names })
    }
}

#[wasm_bindgen]
impl RecordedReport {
    #[wasm_bindgen(unchecked_return_type = "GPUBuffer")]
    pub fn buffer(&self) -> JsValue {
        buffers::to_js(self.pending.buffer())
    }

    /// The report, and pairs of a tensor's name and its norms. Null if the copy has not run.
    pub fn decode(&self, bytes: &[u8]) -> Result<JsValue> {
        json::to_js(&self.pending.decode(bytes).map(|(report, statistics)| {
            let watched = if statistics.is_empty() { &[] } else { &self.names[..] };
            let norms = watched.iter().filter_map(|(id, name)| Some((name, statistics.get(*id)?)));
            (report, norms.collect::<Vec<_>>())
        }))
    }
}
