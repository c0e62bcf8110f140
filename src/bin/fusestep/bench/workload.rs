//! The tensors to time: their sizes, and their rows.

use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use fusestep::{Tensor, limits};

use super::model;

/// A list of tensor sizes, within the library's limits.
#[derive(Clone, Debug)]
pub struct Workload {
    pub name: String,
    /// Runs of equal tensors, as count and elements.
    pub sizes: Vec<(u64, u64)>,
    pub row_len: Option<u64>,
    pub active_rows: Option<f64>,
}

impl FromStr for Workload {
    type Err = anyhow::Error;

    fn from_str(list: &str) -> Result<Self> {
        let counted = |part: &str| {
            let (count, elements) = part.split_once('x')?;
            Some(vec![(count.parse().ok()?, elements.parse().ok()?)])
        };
        let mut sizes = Vec::new();
        for part in list.split(',') {
            sizes.extend(model::built_in(part).or_else(|| counted(part)).with_context(|| {
                format!("{part:?} is not gpt2, resnet18, minilm or COUNTxELEMENTS, like 1000x1024")
            })?);
        }
        Self::new(list.into(), sizes)
    }
}

impl Workload {
    /// Checks the limits first, since even the list of too many tensors would not fit in memory.
    pub fn new(name: String, sizes: Vec<(u64, u64)>) -> Result<Self> {
        let workload = Self { name, sizes, row_len: None, active_rows: None };
        for (size, what, limit) in [
            (workload.count(), "tensors", limits::MAX_TENSORS),
            (workload.largest(), "elements in one tensor", limits::MAX_TENSOR_ELEMENTS),
            (workload.params(), "parameters", limits::MAX_ELEMENTS),
        ] {
            ensure!(size <= limit, "{size} {what} are past the limit of {limit}");
        }
        ensure!(workload.params() > 0, "there are no parameters to update");
        Ok(workload)
    }

    /// The same tensors, each rounded up to whole rows.
    pub fn in_rows(mut self, row_len: u64, active_rows: Option<f64>) -> Result<Self> {
        for (_, elements) in &mut self.sizes {
            *elements = elements.next_multiple_of(row_len);
        }
        Ok(Self { row_len: Some(row_len), active_rows, ..Self::new(self.name, self.sizes)? })
    }

    pub fn count(&self) -> u64 {
        self.sizes.iter().map(|&(count, _)| count).fold(0, u64::saturating_add)
    }

    pub fn largest(&self) -> u64 {
        self.sizes.iter().map(|&(_, elements)| elements).max().unwrap_or(0)
    }

    pub fn params(&self) -> u64 {
        let runs = self.sizes.iter().map(|&(count, elements)| count.saturating_mul(elements));
        runs.fold(0, u64::saturating_add)
    }

    pub fn tensors(&self) -> impl Iterator<Item = Tensor> {
        let each =
            self.sizes.iter().flat_map(|&(count, elements)| (0..count).map(move |_| elements));
        each.enumerate().map(|(index, elements)| match self.row_len {
            Some(len) => Tensor::new(index.to_string(), [(elements / len) as usize, len as usize]),
            None => Tensor::new(index.to_string(), [elements as usize]),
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
