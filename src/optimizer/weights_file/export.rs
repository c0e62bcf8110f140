//! Streams the weights, or their average, into a file that other programs open.

use std::cmp::Reverse;
use std::io::{self, BufWriter, Write};

use rustc_hash::FxHashMap;

use super::file::{StoredTensor, WeightsFile, invalid, pieces};
use super::names::Matching;
use super::parts::Part;
use crate::check;
use crate::error::{Error, Result};
use crate::files::header::{Entry, Header, dtype_of};
use crate::files::parallel;
use crate::formats::format::Format;
use crate::model::tensor::Tensor;
use crate::optimizer::blocking::block_on;
use crate::optimizer::engine::Backend;
use crate::optimizer::handle::Optimizer;

/// `transformers` takes this to mean that the tensors are laid out as in PyTorch.
const METADATA: (&str, &str) = ("format", "pt");
/// The key that safetensors keeps for the metadata.
const RESERVED_NAME: &str = "__metadata__";
/// Parts are read back together until they have this many elements.
const BATCH_ELEMENTS: u64 = 1 << 21;
const OWNER: &str = "cannot export the weights";

/// What an export holds. The default is the weights to
/// [evaluate with](Optimizer::read_evaluation_weights), each in its own format.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExportOptions<'a> {
    /// Write the moving average in place of the weights.
    pub average: bool,
    /// Round every tensor to this format. With `F32`, master weights keep all their digits.
    pub format: Option<Format>,
    /// Also copy this file's tensors that the optimizer lacks, as they are: buffers, and layers that
    /// do not train.
    pub base: Option<&'a WeightsFile<'a>>,
}

/// Some of the bytes of an export.
enum Item<'a> {
    Own(&'a Tensor, Part, Format),
    Copied(&'a WeightsFile<'a>, &'a StoredTensor),
}

impl<B: Backend> Optimizer<B> {
    /// Writes the weights, or their average, to `writer` as an ordinary safetensors file, and
    /// flushes it. Submit recorded steps first.
    pub fn export_weights_to(&self, writer: impl Write, options: ExportOptions) -> Result<()> {
        block_on(self.export_weights_to_async(writer, options))
    }

    /// [`export_weights_to`](Self::export_weights_to) without waiting for the device.
    pub async fn export_weights_to_async(
        &self,
        writer: impl Write,
        options: ExportOptions<'_>,
    ) -> Result<()> {
        let (entries, items): (Vec<_>, Vec<_>) = self.plan_export(options)?.into_iter().unzip();
        let mut out = Output(BufWriter::new(writer));
        out.write(&Header::write(METADATA, entries.into_iter(), invalid)?)?;

        let (mut batch, mut elements, mut buffer) = (Vec::new(), 0, Vec::new());
        for item in items.iter().flatten() {
            if elements >= BATCH_ELEMENTS || matches!(item, Item::Copied(..)) {
                self.write_batch(&std::mem::take(&mut batch), options.average, &mut out).await?;
                elements = 0;
            }
            match item {
                Item::Own(tensor, part, format) => {
                    batch.push((*tensor, part, *format));
                    elements += part.elements().end - part.elements().start;
                }
                Item::Copied(base, stored) => pieces(0..stored.entry.bytes())
                    .try_for_each(|range| out.write(base.bytes(stored, range, &mut buffer)?))?,
            }
        }
        self.write_batch(&batch, options.average, &mut out).await?;
        options.base.map_or(Ok(()), WeightsFile::check_unchanged)?;
        out.0.flush().map_err(write_failed)
    }

    /// Each tensor's line in the header and its contents, in the file's order.
    fn plan_export<'a>(
        &'a self,
        options: ExportOptions<'a>,
    ) -> Result<Vec<(Entry, Vec<Item<'a>>)>> {
        self.run.check_whole("export")?;
        let description = self.description();
        let has_average = description.options.ema_decay.is_some();
        check::that("average", has_average || !options.average, "needs `ema_decay` to be set")
            .map_err(|problem| problem.of(OWNER))?;
        let mut plan = Vec::new();
        for (id, tensor) in description.tensors() {
            let format = options.format.unwrap_or(self.weights_format(tensor));
            let (key, shape) = (tensor.name.clone(), tensor.shape.clone());
            let parts = self.parts(id, false)?.into_iter();
            let items = parts.map(|part| Item::Own(tensor, part, format)).collect();
            plan.push((Entry { key, dtype: dtype_of(format), shape }, items));
        }
        if let Some(base) = options.base {
            let matching = Matching::new(description, base);
            check_no_stale_copies(base, &matching)?;
            let copied =
                |stored: &'a StoredTensor| (stored.entry.clone(), vec![Item::Copied(base, stored)]);
            plan.extend(matching.extra.into_iter().map(copied));
        }
        if plan.iter().any(|(entry, _)| entry.key == RESERVED_NAME) {
            let problem = "safetensors keeps this name for itself".into();
            return Err(Error::InvalidTensor { tensor: RESERVED_NAME.into(), problem });
        }
        // Widest first aligns every tensor, for readers that map the file.
        plan.sort_by_key(|(entry, _)| Reverse(entry.dtype.bitsize()));
        Ok(plan)
    }

    async fn write_batch(
        &self,
        batch: &[(&Tensor, &Part, Format)],
        average: bool,
        out: &mut Output<impl Write>,
    ) -> Result<()> {
        let parts: Vec<_> = batch.iter().map(|&(_, part, _)| part).collect();
        let is_stored = |part: &Part, format| part.format == format && part.iterate.is_none();
        if !average && batch.iter().all(|&(_, part, format)| is_stored(part, format)) {
            return self.read_stored(&parts, |bytes| out.write(bytes)).await;
        }
        let (what, values) =
            (if average { "average" } else { "weights" }, self.read_parts(&parts, average).await?);
        let encoded = parallel::map(batch.iter().zip(&values), |(): &mut (), (item, values)| {
            let &(tensor, part, format) = item;
            part.check_fit(tensor, what, values, format).map(|()| format.encode(values))
        });
        encoded.into_iter().try_for_each(|bytes| out.write(&bytes?))
    }
}

/// Refuses a base that would put untrained weights beside the trained ones under another name. A
/// program that opens the export might take those, without a word.
fn check_no_stale_copies(base: &WeightsFile, matching: &Matching) -> Result<()> {
    let refuse = |problem: String| check::that("base", false, problem).map_err(|it| it.of(OWNER));
    if let Some(advice) = matching.prefix_advice() {
        return refuse(format!("holds the same tensors under other names: {advice}"));
    }
    let mut replaced = FxHashMap::default();
    for pair in &matching.pairs {
        replaced.extend(fingerprint(base, pair.stored)?.map(|print| (print, pair.stored.name())));
    }
    for stored in &matching.extra {
        if let Some(original) = fingerprint(base, stored)?.and_then(|print| replaced.get(&print)) {
            return refuse(format!(
                "holds {:?} as a copy of {original:?}, which has been trained; if they are tied, drop the copy with `WeightsFile::retain`, and otherwise give it to the optimizer as a frozen tensor",
                stored.name()
            ));
        }
    }
    Ok(())
}

/// The shape and the checksums of both ends of a matrix, which tell tied ones from others.
/// Vectors and constant matrices have none, because they are often equal by chance.
fn fingerprint<'a>(
    file: &WeightsFile,
    stored: &'a StoredTensor,
) -> Result<Option<(&'a [usize], [u32; 2])>> {
    const SAMPLE_BYTES: u64 = 16 << 10;
    if stored.shape().len() < 2 || !stored.is_float() {
        return Ok(None);
    }
    let (len, mut buffers) = (stored.entry.bytes(), [Vec::new(), Vec::new()]);
    let [head, tail] = &mut buffers;
    let head = file.bytes(stored, 0..len.min(SAMPLE_BYTES), head)?;
    let tail = file.bytes(stored, len.saturating_sub(SAMPLE_BYTES)..len, tail)?;
    let element_bytes = stored.entry.dtype.bitsize().div_ceil(8);
    let varies =
        |sample: &[u8]| sample.iter().zip(sample.iter().skip(element_bytes)).any(|(a, b)| a != b);
    let sums = [head, tail].map(crc32fast::hash);
    Ok((varies(head) || varies(tail)).then_some((stored.shape(), sums)))
}

struct Output<W: Write>(BufWriter<W>);

impl<W: Write> Output<W> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.write_all(bytes).map_err(write_failed)
    }
}

fn write_failed(cause: io::Error) -> Error {
    Error::Io { what: "write the weights".into(), cause }
}
