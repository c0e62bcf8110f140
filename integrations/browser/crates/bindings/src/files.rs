//! Checkpoints and weights files. Their bytes stay in JavaScript, and pass through in pieces,
//! because the WebAssembly's memory is small and never shrinks.

use std::io;
use std::ops::Range;

use fusestep::{Checkpoint, Error, ExportOptions, Format, Source, Weights, WeightsFile};
use js_sys::{Array, Float32Array, Uint8Array};
use serde::Deserialize;
use wasm_bindgen::prelude::*;

use crate::optimizer::Core;
use crate::{Result, description, json};

struct Bytes {
    array: Uint8Array,
    len: u32,
}

impl From<Uint8Array> for Bytes {
    fn from(array: Uint8Array) -> Self {
        Self { len: array.length(), array }
    }
}

impl Source for Bytes {
    fn size(&self) -> u64 {
        self.len.into()
    }

    fn can_change(&self) -> bool {
        true
    }

    fn check_unchanged(&self) -> fusestep::Result<()> {
        if self.array.length() == self.len {
            return Ok(());
        }
        let cause = io::Error::other("their buffer has been transferred or resized");
        Err(Error::Io { what: "read the file's bytes".into(), cause })
    }

    fn read<'a>(
        &'a self,
        range: Range<u64>,
        buffer: &'a mut Vec<u8>,
    ) -> fusestep::Result<&'a [u8]> {
        self.check_unchanged()?;
        buffer.resize((range.end - range.start) as usize, 0);
        self.array.subarray(range.start as u32, range.end as u32).copy_to(buffer);
        Ok(buffer)
    }
}

/// Gathers what is written as `Uint8Array`s.
struct Pieces<'a>(&'a Array);

impl io::Write for Pieces<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.push(&Uint8Array::from(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[wasm_bindgen]
pub struct OpenCheckpoint(Checkpoint<'static>);

#[wasm_bindgen]
impl OpenCheckpoint {
    #[wasm_bindgen(constructor)]
    pub fn new(bytes: Uint8Array) -> Result<Self> {
        Ok(Self(Checkpoint::from_source(Bytes::from(bytes))?))
    }

    pub fn description(&self) -> Result<String> {
        description::write(self.0.description())
    }

    pub fn progress(&self) -> Result<String> {
        json::write(&self.0.progress())
    }

    pub fn read_weights(&self, name: &str) -> Result<Float32Array> {
        Ok(self.0.read_weights(name)?[..].into())
    }
}

#[wasm_bindgen]
pub struct OpenWeights(WeightsFile<'static>);

#[wasm_bindgen]
impl OpenWeights {
    #[wasm_bindgen(constructor)]
    pub fn new(mut shards: Vec<Uint8Array>) -> Result<Self> {
        Ok(Self(match shards.len() {
            1 => WeightsFile::from_source(Bytes::from(shards.remove(0)))?,
            _ => WeightsFile::from_sources(shards.into_iter().map(Bytes::from))?,
        }))
    }

    /// Each tensor's name, shape and type.
    pub fn tensors(&self) -> Result<String> {
        let tensors = self.0.tensors().iter();
        let tensors = tensors.map(|tensor| (tensor.name(), tensor.shape(), tensor.dtype()));
        json::write(&tensors.collect::<Vec<_>>())
    }

    /// `names` has each tensor's new name in turn, or null to drop it.
    pub fn rename(&mut self, names: Vec<JsValue>) -> Result<()> {
        let mut kept = names.iter().map(JsValue::is_string);
        self.0.retain(|_| kept.next().unwrap_or_default());
        let mut new_names = names.iter().filter_map(JsValue::as_string);
        Ok(self.0.rename(|_| new_names.next().unwrap_or_default())?)
    }

    pub fn read(&self, name: &str) -> Result<Float32Array> {
        Ok(self.0.read(name)?[..].into())
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct SaveOptions {
    weights: Weights,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct WrittenExportOptions {
    average: bool,
    format: Option<Format>,
}

#[wasm_bindgen]
impl Core {
    pub async fn save(&self, options: String) -> Result<Array> {
        let SaveOptions { weights } = json::parse("save options", &options)?;
        let pieces = Array::new();
        self.optimizer.save_to_async(Pieces(&pieces), weights).await?;
        Ok(pieces)
    }

    pub async fn load(&mut self, checkpoint: &OpenCheckpoint, options: String) -> Result<()> {
        let options = json::parse("load options", &options)?;
        Ok(self.optimizer.load_from_async(&checkpoint.0, options).await?)
    }

    pub async fn load_matching(
        &mut self,
        checkpoint: &OpenCheckpoint,
        options: String,
    ) -> Result<String> {
        let options = json::parse("load options", &options)?;
        json::write(&self.optimizer.load_matching_async(&checkpoint.0, options).await?)
    }

    pub fn load_weights(&mut self, file: &OpenWeights) -> Result<()> {
        Ok(self.optimizer.load_weights_from(&file.0)?)
    }

    pub fn load_matching_weights(&mut self, file: &OpenWeights) -> Result<String> {
        json::write(&self.optimizer.load_matching_weights(&file.0)?)
    }

    pub async fn export_weights(&self, options: String) -> Result<Array> {
        self.export(&options, None).await
    }

    pub async fn export_weights_onto(&self, base: &OpenWeights, options: String) -> Result<Array> {
        self.export(&options, Some(&base.0)).await
    }

    async fn export(&self, options: &str, base: Option<&WeightsFile<'_>>) -> Result<Array> {
        let WrittenExportOptions { average, format } = json::parse("export options", options)?;
        let (pieces, options) = (Array::new(), ExportOptions { average, format, base });
        self.optimizer.export_weights_to_async(Pieces(&pieces), options).await?;
        Ok(pieces)
    }
}
