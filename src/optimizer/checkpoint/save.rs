//! Streams an optimizer's stored bytes into a checkpoint.

use std::cmp::Reverse;
use std::io::Write;

use super::container::{VERSION, Writer, invalid};
use super::saved::Weights;
use super::schema::{Manifest, Member, Progress, SavedGroup};
use crate::error::Result;
use crate::files::header::{Entry, check_text_size};
use crate::model::description::Tensor;
use crate::model::layout::Array;
use crate::optimizer::blocking::block_on;
use crate::optimizer::engine::{Backend, Setup};
use crate::optimizer::handle::Optimizer;

impl<B: Backend> Optimizer<B> {
    /// Writes a checkpoint to `writer`, and flushes it. Submit recorded steps first.
    pub fn save_to(&self, writer: impl Write, weights: Weights) -> Result<()> {
        block_on(self.save_to_async(writer, weights))
    }

    /// [`save_to`](Self::save_to) without waiting for the device.
    pub async fn save_to_async(&self, writer: impl Write, weights: Weights) -> Result<()> {
        let Setup { description, frozen, column_rates, origin, .. } = self.setup.whole()?;
        let mut arrays = Vec::new();
        for (id, tensor) in description.tensors() {
            let layout = description.layout(tensor);
            for array in Array::ALL {
                let Some(coding) = layout[array] else { continue };
                if array == Array::Grads || (array == Array::Weights && !weights.include(tensor)) {
                    continue;
                }
                self.backend.check_access(description, id, array, false)?;
                let entry = Entry::array(description, tensor, array, coding);
                arrays.push((entry, description.whole(id, array)));
            }
        }
        // Widest first aligns every array, for readers that map the file.
        arrays.sort_by_key(|(entry, span)| (Reverse(entry.dtype.bitsize()), span.array as usize));
        let (array_entries, spans): (Vec<_>, Vec<_>) = arrays.into_iter().unzip();

        let member = |(tensor, &frozen): (&Tensor, _)| Member {
            name: tensor.name.clone(),
            shape: tensor.shape.clone(),
            group: tensor.group.0,
            frozen,
        };
        let group = |&group| SavedGroup { group, initial_lr: None };
        let progress = Progress::new(&self.backend.read_status().await?, &description.options);
        let manifest = Manifest {
            version: VERSION,
            options: Some(description.options),
            progress,
            schedule_factor: Some(description.options.schedule.factor(progress.schedule_steps)),
            groups: description.groups.iter().map(group).collect(),
            tensors: description.tensors.iter().zip(frozen).map(member).collect(),
            scaler: None,
            origin: origin.clone(),
        };
        let manifest = serde_json::to_vec(&manifest).map_err(invalid)?;
        check_text_size("manifest", manifest.len() as u64)?;
        let counts = self.backend.read_counts(0..description.tensors.len()).await?;

        let rated =
            description.tensors.iter().zip(column_rates).filter(|(_, rates)| rates.is_some());
        let entries = (description.tensors.iter().map(Entry::step))
            .chain(rated.map(|(tensor, _)| Entry::column_rates(tensor)))
            .chain(array_entries)
            .chain([Entry::manifest(vec![manifest.len()])]);
        let mut writer = Writer::start(writer, entries.collect())?;
        writer.write(bytemuck::cast_slice(&counts))?;
        for rates in column_rates.iter().flatten() {
            writer.write(bytemuck::cast_slice(rates))?;
        }
        self.backend.read(description, &spans, |bytes| writer.write(bytes)).await?;
        writer.write(&manifest)?;
        writer.finish()
    }
}
