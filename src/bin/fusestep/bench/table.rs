//! Prints records as they come: as a table, or as JSON.

use std::io::Write;

use anyhow::Result;

use super::case::{Case, shape_name};
use super::record::{CACHE_BYTES, Record};

/// Which tables have a column.
enum Shown {
    Always,
    OnWgpu,
    WithProducts,
}

use Shown::{Always, OnWgpu, WithProducts};

/// A heading, where it is shown, and its cell.
type Figure = (&'static str, Shown, fn(&Record) -> String);

const FIGURES: [Figure; 15] = [
    ("params", Always, |record| with_prefix(record.case.workload.params() as f64)),
    ("   MiB ", Always, |record| {
        let mark = if record.fits_cache { '*' } else { ' ' };
        format!("{:.1}{mark}", record.bytes_touched as f64 / f64::from(1 << 20))
    }),
    ("step ms", Always, |record| digits(record.median_ms)),
    ("spread", Always, |record| {
        let [low, high] = record.quartiles_ms;
        format!("±{:.0}%", 50.0 * (high - low) / record.median_ms)
    }),
    ("device ms", OnWgpu, |record| record.gpu_ms.map_or("-".into(), digits)),
    ("host ms", OnWgpu, |record| record.host_ms.map_or("-".into(), digits)),
    ("latency ms", OnWgpu, |record| digits(record.latency_ms)),
    ("params/s", Always, |record| with_prefix(record.params_per_s)),
    ("  GB/s", Always, |record| digits(record.gb_per_s)),
    ("GFLOP/s", WithProducts, |record| record.gflop_per_s.map_or("-".into(), digits)),
    ("plain GFLOP/s", WithProducts, |record| record.product_gflop_per_s.map_or("-".into(), digits)),
    ("ceiling ms", Always, |record| digits(record.ceiling_ms)),
    ("share", Always, |record| format!("{:.0}%", 100.0 * record.ceiling_share)),
    ("B/param", Always, |record| format!("{:.2}", record.bytes_per_param)),
    ("dispatches", OnWgpu, |record| record.dispatches.to_string()),
];
const LABELS: [&str; 4] = ["rule", "mode", "tensors", "shape"];

/// Three significant digits, as far as five decimals allow.
fn digits(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 5.0) as usize)
}

/// Such as `16.8M`.
pub fn with_prefix(value: f64) -> String {
    let power = (value.log10() / 3.0).clamp(0.0, 4.0) as usize;
    let scaled = digits(value / 1e3_f64.powi(power as i32));
    format!("{}{}", scaled.parse::<f64>().unwrap_or(value), ["", "k", "M", "G", "T"][power])
}

fn labels(case: &Case) -> Vec<String> {
    let always =
        [case.rule().into(), case.features(), case.workload.name.escape_debug().to_string()];
    always.into_iter().chain(case.shape.map(shape_name)).collect()
}

pub struct Table {
    json: bool,
    label_widths: [usize; LABELS.len()],
    has_products: bool,
    has_heading: bool,
}

impl Table {
    pub fn new(cases: &[Case], json: bool) -> Self {
        let mut label_widths = LABELS.map(str::len);
        for case in cases {
            for (width, label) in label_widths.iter_mut().zip(labels(case)) {
                // A formatter panics on a width past 16 bits.
                *width = label.chars().count().clamp(*width, 80);
            }
        }
        let has_products = cases.iter().any(|case| case.mode.group.rule.needs_matrices());
        Self { json, label_widths, has_products, has_heading: false }
    }

    pub fn write(&mut self, record: &Record, out: &mut impl Write) -> Result<()> {
        if self.json {
            return Ok(writeln!(out, "{}", serde_json::to_string(record)?)?);
        }
        let labels = labels(&record.case);
        let on_wgpu = record.case.shape.is_some();
        let line = |label: &dyn Fn(usize) -> String, figure: &dyn Fn(&Figure) -> String| {
            let left =
                (0..labels.len()).map(|at| format!("{:1$}", label(at), self.label_widths[at]));
            let shown = FIGURES.iter().filter(|(_, shown, _)| match shown {
                Always => true,
                OnWgpu => on_wgpu,
                WithProducts => self.has_products,
            });
            let right = shown.map(|column| format!("{:>1$}", figure(column), column.0.len()));
            left.chain(right).collect::<Vec<_>>().join("  ")
        };
        if !self.has_heading {
            writeln!(out, "Device {}", record.device)?;
            let copy = digits(record.copy_gb_per_s);
            writeln!(out, "A plain copy moves {copy} GB/s, counting bytes read and written.\n")?;
            writeln!(out, "{}", line(&|at| LABELS[at].into(), &|column| column.0.into()))?;
        }
        writeln!(out, "{}", line(&|at| labels[at].clone(), &|column| column.2(record)))?;
        self.has_heading = true;
        Ok(())
    }

    /// Explains the mark, if a row has it.
    pub fn finish(self, records: &[Record], out: &mut impl Write) -> Result<()> {
        if !self.json && records.iter().any(|record| record.fits_cache) {
            let mib = CACHE_BYTES >> 20;
            writeln!(
                out,
                "\n* Under {mib} MiB, a workload may stay in a cache, so its speed is not that of memory."
            )?;
        }
        Ok(())
    }
}
