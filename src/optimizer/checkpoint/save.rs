//! Streams an optimizer's stored bytes into a checkpoint.

use std::cmp::Reverse;
use std::io::Write;

use super::container::{VERSION, Writer, invalid};
use super::saved::Weights;
use super::schema::{Manifest, Member, Progress, SavedGroup};
use crate::error::Result;
use crate::files::header::{Entry, check_text_size};
use crate::model::layout::{Array, Lot};
use crate::model::tensor::Tensor;
use crate::optimizer::blocking::block_on;
use crate::optimizer::engine::Backend;
use crate::optimizer::handle::Optimizer;
use crate::optimizer::run::{Record, Run};

impl<B: Backend> Optimizer<B> {
    /// Writes a checkpoint to `writer`, and flushes it. Submit recorded steps first.
    pub fn save_to(&self, writer: impl Write, weights: Weights) -> Result<()> {
        block_on(self.save_to_async(writer, weights))
    }

    /// [`save_to`](Self::save_to) without waiting for the device.
    pub async fn save_to_async(&self, writer: impl Write, weights: Weights) -> Result<()> {
        self.run.check_whole("save")?;
        let Run { description, records, origin, .. } = &self.run;
        let mut arrays = Vec::new();
        for (position, tensor, record) in self.run.tensors() {
            let is_saved = |&(array, _): &(Array, _)| match array.lot() {
                Lot::Tensor => array == Array::Weights && weights.include(tensor),
                Lot::State => record.has_state,
                Lot::Copies => true,
                Lot::Stash => false,
            };
            for (array, coding) in description.layout(tensor).codings().filter(is_saved) {
                self.backend.check_access(&self.run, position, array, false)?;
                let entry = Entry::array(description, tensor, array, coding);
                arrays.push((entry, description.whole(position, array)));
            }
        }
        // Widest first aligns every array, for readers that map the file.
        arrays.sort_by_key(|(entry, span)| (Reverse(entry.dtype.bitsize()), span.array.index()));
        let (array_entries, spans): (Vec<_>, Vec<_>) = arrays.into_iter().unzip();

        let member = |(_, tensor, record): (_, &Tensor, &Record<_>)| Member {
            name: tensor.name.clone(),
            shape: tensor.shape.clone(),
            group: tensor.group.0,
            frozen: record.settings.frozen,
            lr_scale: Some(record.settings.lr_scale).filter(|&factor| factor != 1.0),
        };
        let group = |group: &Option<_>| group.map(|group| SavedGroup { group, initial_lr: None });
        let progress = Progress::new(&self.backend.read_status().await?, &description.options);
        let manifest = Manifest {
            version: VERSION,
            options: Some(description.options),
            progress,
            schedule_factor: Some(description.options.schedule.factor(progress.schedule_steps)),
            groups: description.groups.iter().map(group).collect(),
            tensors: self.run.tensors().map(member).collect(),
            scaler: None,
            origin: origin.clone(),
        };
        let manifest = serde_json::to_vec(&manifest).map_err(invalid)?;
        check_text_size("manifest", manifest.len() as u64)?;
        let counters = self.backend.read_counters(&self.run, 0..records.len()).await?;

        let (mut entries, mut words) = (Vec::new(), Vec::new());
        for ((_, tensor, record), counters) in self.run.tensors().zip(counters) {
            entries.push(Entry::step(tensor));
            words.push(counters.step);
            let running = description.group_of(tensor).rule.declaration().running();
            for (scalar, value) in running.iter().zip(counters.running).filter(|_| record.has_state)
            {
                entries.push(Entry::running(tensor, scalar));
                words.push(value.to_bits());
            }
            if let Some(rates) = &record.settings.column_rates {
                entries.push(Entry::column_rates(tensor));
                words.extend(rates.iter().map(|rate| rate.to_bits()));
            }
        }
        entries.extend(array_entries.into_iter().chain([Entry::manifest(vec![manifest.len()])]));
        let mut writer = Writer::start(writer, entries)?;
        writer.write(bytemuck::cast_slice(&words))?;
        self.backend.read(&self.run, &spans, |bytes| writer.write(bytes)).await?;
        writer.write(&manifest)?;
        writer.finish()
    }
}
