//! Checks every weight that a file would give, and only then writes them.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use super::file::{StoredTensor, WeightsFile, invalid};
use super::names::{Matching, Pair, list};
use super::parts::Part;
use crate::error::{Error, Result};
use crate::files::parallel;
use crate::formats::format::Format;
use crate::optimizer::checkpoint::schema::MANIFEST_KEY;
use crate::optimizer::engine::Backend;
use crate::optimizer::handle::Optimizer;
use crate::optimizer::unmatched::Unmatched;

/// The most parts that are read together, in parallel, before they are written in turn.
const BATCH: usize = 8;

fn mismatch(problem: impl ToString) -> Error {
    Error::WeightsMismatch(problem.to_string())
}

impl Matching<'_> {
    fn unmatched(&self) -> Unmatched {
        Unmatched {
            missing: self.missing.iter().map(|&name| name.into()).collect(),
            extra: self.extra.iter().map(|stored| stored.name().into()).collect(),
        }
    }

    /// Unless `is_strict`, it is enough that one name matches.
    fn check_names(&self, is_strict: bool) -> Result<()> {
        // What is not a float is a buffer, so passing over it loses no parameter.
        let floats = self.extra.iter().filter(|stored| stored.is_float());
        let extra: Vec<_> = floats.map(|stored| stored.name()).collect();
        let sides = [("the file", &self.missing), ("the optimizer", &extra)];
        let lacks = sides.iter().filter(|(_, names)| !names.is_empty());
        let lacks: Vec<_> =
            lacks.map(|(side, names)| format!("{side} lacks {}", list(names))).collect();
        if lacks.is_empty() || !(is_strict || self.pairs.is_empty()) {
            return Ok(());
        }
        let is_checkpoint = self.extra.iter().any(|stored| stored.name() == MANIFEST_KEY);
        let advice = self.prefix_advice().unwrap_or_else(|| match self.pairs.is_empty() {
            true if is_checkpoint => "it is a checkpoint, which `load` and `load_from` read".into(),
            true => "no name is the same on both sides".into(),
            false => "to load the tensors that both have, use `load_matching_weights`".into(),
        });
        Err(mismatch(format_args!("{}; {advice}", lacks.join("; "))))
    }

    /// A model that is quantized to 8-bit floats keeps a scale beside each such tensor, under a name
    /// such as `weight_scale_inv` or `scale_weight`. Without it, the values are far off.
    fn check_unscaled(&self) -> Result<()> {
        fn module_and_field(stored: &StoredTensor) -> (&str, &str) {
            stored.name().rsplit_once('.').unwrap_or(("", stored.name()))
        }
        let scales =
            self.extra.iter().filter(|stored| module_and_field(stored).1.contains("scale"));
        let scales: FxHashMap<_, _> =
            scales.map(|stored| (module_and_field(stored).0, stored.name())).collect();
        for Pair { stored, .. } in
            self.pairs.iter().filter(|pair| pair.stored.entry.dtype.bitsize() == 8)
        {
            if let Some(scale) = scales.get(module_and_field(stored).0) {
                let name = stored.name();
                return Err(invalid(format_args!(
                    "tensor {name:?} is quantized, with its scale in {scale:?}; save it in 16 or 32 bits first"
                )));
            }
        }
        Ok(())
    }
}

impl Pair<'_> {
    fn check_shape(&self) -> Result<()> {
        let (name, own, stored) = (&self.tensor.name, &self.tensor.shape, self.stored.shape());
        let advice = match own.iter().eq(stored.iter().rev()) {
            _ if own == stored => return Ok(()),
            true => "the file holds it transposed",
            false => "to leave it out, use `WeightsFile::retain`",
        };
        Err(mismatch(format_args!(
            "tensor {name:?} has the shape {own:?}, but {stored:?} in the file; {advice}"
        )))
    }

    fn read<'a>(
        &self,
        file: &'a WeightsFile,
        part: &Part,
        buffer: &'a mut Vec<u8>,
    ) -> Result<Cow<'a, [f32]>> {
        let values = file.floats(self.stored, part.elements(), buffer)?;
        part.check_fit(self.tensor, "weights", &values, part.format).map_err(mismatch)?;
        Ok(values)
    }
}

impl<B: Backend> Optimizer<B> {
    /// Sets every tensor's weights from the tensor of the same name in `file`, whatever its float
    /// type, as [`write_weights`](Self::write_weights) would. It fails if the file lacks a tensor or
    /// has a float tensor besides. Everything is checked before anything changes. It does not wait
    /// for the device, so it works in a browser too.
    pub fn load_weights_from(&mut self, file: &WeightsFile) -> Result<()> {
        self.load_weights_by_name(file, true).map(drop)
    }

    /// [`load_weights_from`](Self::load_weights_from) for the tensors that both sides have, of
    /// which there must be at least one. It lists the others.
    pub fn load_matching_weights(&mut self, file: &WeightsFile) -> Result<Unmatched> {
        self.load_weights_by_name(file, false)
    }

    fn load_weights_by_name(&mut self, file: &WeightsFile, is_strict: bool) -> Result<Unmatched> {
        self.run.check_whole("load weights")?;
        let description = self.description().clone();
        let matching = Matching::new(&description, file);
        let mut parts = Vec::new();
        for pair in &matching.pairs {
            pair.stored.decoder()?;
            pair.check_shape()?;
            parts.extend(self.parts(pair.id, true)?.into_iter().map(|part| (pair, part)));
        }
        matching.check_unscaled()?;
        matching.check_names(is_strict)?;
        // A disk that spins or reads ahead is fastest in the file's own order.
        parts.sort_by_key(|(pair, _)| (pair.stored.shard, pair.stored.bytes.start));

        let check = |buffer: &mut _, (pair, part): &(&Pair, _)| pair.read(file, part, buffer).err();
        let problem = parallel::map(parts.iter(), check).into_iter().flatten().next();
        // A file that has changed would explain any problem with its values.
        file.check_unchanged()?;
        problem.map_or(Ok(()), Err)?;

        // The file can still be rewritten or fail to read, and a mix of two models must not train.
        self.run.half_loaded = true;
        self.write_parts(file, &parts).map_err(|error| match error {
            Error::Io { .. } | Error::WeightsMismatch(_) => Error::HalfLoaded(error.to_string()),
            other => other,
        })?;
        self.run.half_loaded = false;
        Ok(matching.unmatched())
    }

    fn write_parts(&mut self, file: &WeightsFile, parts: &[(&Pair, Part)]) -> Result<()> {
        let mut buffers: [Vec<u8>; BATCH] = Default::default();
        for batch in parts.chunks(BATCH) {
            let batch = batch.iter().zip(&mut buffers);
            let read = parallel::map(batch, |(): &mut (), ((pair, part), buffer)| {
                let values = pair.read(file, part, buffer)?;
                let rounded =
                    (part.format != Format::F32).then(|| part.format.encode(&values).into_owned());
                Ok((part, values, rounded))
            });
            for (part, values, rounded) in read.into_iter().collect::<Result<Vec<_>>>()? {
                let stored = rounded.as_deref().unwrap_or(bytemuck::cast_slice(&values));
                self.write_part(part, &values, stored)?;
            }
        }
        file.check_unchanged()
    }
}
