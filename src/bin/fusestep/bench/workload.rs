//! The tensors to time: their shapes, and which of their rows are visible.

use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use fusestep::{Tensor, limits};

use super::models;

/// A list of tensor shapes, within the library's limits.
#[derive(Clone, Debug)]
pub struct Workload {
    pub name: String,
    /// Runs of equal tensors, as their count and their dimensions.
    shapes: Vec<(u64, Vec<u64>)>,
    pub row_len: Option<u64>,
    pub active_rows: Option<f64>,
}

/// What `--json` says about a workload.
#[derive(serde::Serialize)]
pub struct Listing<'a> {
    tensors: &'a str,
    params: u64,
    sizes: Vec<(u64, u64)>,
    shapes: &'a [(u64, Vec<u64>)],
}

impl FromStr for Workload {
    type Err = anyhow::Error;

    fn from_str(list: &str) -> Result<Self> {
        let counted = |part: &str| {
            let numbers = part.split(['x', '×']).map(|number| number.trim().parse().ok());
            let numbers: Vec<u64> = numbers.collect::<Option<_>>()?;
            (numbers.len() > 1).then(|| (numbers[0], numbers[1..].to_vec()))
        };
        let mut shapes = Vec::new();
        for part in list.to_lowercase().split(',').map(str::trim) {
            match models::built_in(part) {
                Some(model) => shapes.extend(model.into_iter().map(|shape| (1, shape))),
                None => shapes.push(counted(part).with_context(|| {
                    format!(
                        "{part:?} is not gpt2, gpt2-inner, resnet18, minilm, COUNTxELEMENTS like 1000x1024, or COUNTxROWSxCOLUMNS like 60x512x768"
                    )
                })?),
            }
        }
        Self::new(list.into(), shapes)
    }
}

fn elements(shape: &[u64]) -> u64 {
    shape.iter().copied().fold(1, u64::saturating_mul)
}

impl Workload {
    /// Checks the limits first, since even the list of too many tensors would not fit in memory.
    pub fn new(name: String, mut shapes: Vec<(u64, Vec<u64>)>) -> Result<Self> {
        shapes.retain(|&(count, _)| count > 0);
        let dimensions = shapes.iter().map(|(_, shape)| shape.len() as u64).max().unwrap_or(0);
        let workload = Self { name, shapes, row_len: None, active_rows: None };
        for (size, what, limit) in [
            (workload.count(), "tensors", limits::MAX_TENSORS),
            (dimensions, "dimensions", limits::MAX_DIMENSIONS),
            (workload.largest(), "elements in one tensor", limits::MAX_TENSOR_ELEMENTS),
            (workload.params(), "parameters", limits::MAX_ELEMENTS),
        ] {
            ensure!(size <= limit, "{size} {what} are past the limit of {limit}");
        }
        ensure!(workload.params() > 0, "there are no parameters to update");
        Ok(workload)
    }

    /// The same tensors as matrices, each rounded up to whole rows.
    pub fn in_rows(mut self, row_len: u64, active_rows: Option<f64>) -> Result<Self> {
        for (_, shape) in &mut self.shapes {
            *shape = vec![elements(shape).div_ceil(row_len), row_len];
        }
        Ok(Self { row_len: Some(row_len), active_rows, ..Self::new(self.name, self.shapes)? })
    }

    /// Without its vectors and scalars.
    pub fn matrices(mut self) -> Result<Self> {
        let all = self.count();
        self.shapes.retain(|(_, shape)| shape.len() > 1);
        ensure!(
            self.params() > 0,
            "muon updates only matrices, and {:?} has none; give shapes like 200x64x64",
            self.name
        );
        if self.count() < all {
            self.name += " (matrices)";
        }
        Ok(self)
    }

    /// Runs of equal tensors, as their count and their elements.
    fn sizes(&self) -> impl Iterator<Item = (u64, u64)> {
        self.shapes.iter().map(|(count, shape)| (*count, elements(shape)))
    }

    pub fn count(&self) -> u64 {
        self.sizes().map(|(count, _)| count).fold(0, u64::saturating_add)
    }

    pub fn largest(&self) -> u64 {
        self.sizes().map(|(_, elements)| elements).max().unwrap_or(0)
    }

    pub fn params(&self) -> u64 {
        let runs = self.sizes().map(|(count, elements)| count.saturating_mul(elements));
        runs.fold(0, u64::saturating_add)
    }

    pub fn listing(&self) -> Listing<'_> {
        let (params, sizes) = (self.params(), self.sizes().collect());
        Listing { tensors: &self.name, params, sizes, shapes: &self.shapes }
    }

    pub fn tensors(&self) -> impl Iterator<Item = Tensor> {
        let each = self.shapes.iter().flat_map(|(count, shape)| (0..*count).map(move |_| shape));
        each.enumerate().map(|(index, shape)| {
            let shape: Vec<_> = shape.iter().map(|&size| size as usize).collect();
            Tensor::new(index.to_string(), shape)
        })
    }

    /// A seeded flag for every row of every tensor, if rows are masked.
    pub fn mask(&self) -> Result<Option<Mask>> {
        let Some((row_len, share)) = self.row_len.zip(self.active_rows) else { return Ok(None) };
        let mut random = fastrand::Rng::with_seed(2);
        let mut flags = zeros((self.params() / row_len) as usize)?;
        flags.fill_with(|| u32::from(random.f64() < share));
        Ok(Some(Mask { row_len, flags }))
    }
}

/// The rows of all tensors, one after another.
pub struct Mask {
    pub row_len: u64,
    pub flags: Vec<u32>,
}

/// Fails with an error, not an abort, if memory is short.
pub fn zeros<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).ok().with_context(|| format!("out of memory for {len} values"))
}
