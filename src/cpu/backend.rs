//! The CPU backend: the fast path in f32, and the reference in f64.

use std::ops::Range;

use fearless_simd::Level;

use super::history::History;
use super::lent::Lent;
use super::store::Store;
use super::{reference, store, tile};
use crate::error::Result;
use crate::formats::format::Format;
use crate::math::noise::name_hash;
use crate::math::number::Float;
use crate::model::description::{Description, Storage, Tensor, TensorId};
use crate::model::layout::{Array, Coding, Span};
use crate::model::precision::Precision;
use crate::optimizer::blocking::block_on;
use crate::optimizer::engine::{Backend, Change, Engine, Setup};
use crate::optimizer::handle::{FRESH_ROW, Optimizer};
use crate::step::status::{Report, Status, saturate};

/// An optimizer in host memory, on rayon's threads and the widest SIMD that the CPU has.
pub type CpuOptimizer = Optimizer<OnCpu<f32>>;

/// The same rules in f64, to [`compare`](crate::compare) other optimizers against.
pub type Reference = Optimizer<OnCpu<f64>>;

/// The backend of [`CpuOptimizer`] and [`Reference`].
pub struct OnCpu<T> {
    pub(super) store: Store<T>,
    pub(super) records: Vec<Record>,
    pub(super) masks: Vec<Option<Vec<u32>>>,
    pub(super) status: Status,
    /// For each group, the largest weight that its format holds.
    pub(super) max_weights: Vec<f32>,
    /// The instruction set.
    pub(super) level: Level,
    /// [`OnCpu::run`], named where `T` is known. That compiles the kernels in this crate, once
    /// and at its optimisation level, instead of in every crate that takes a step.
    pub(super) run: Run<T>,
    /// Empty, except in the reference.
    pub(super) histories: Vec<History>,
}

pub(super) type Run<T> = fn(&mut OnCpu<T>, &Setup, Vec<Lent>) -> Result<()>;

/// What is remembered of a tensor besides its arrays.
pub(super) struct Record {
    pub(super) name_hash: u32,
    pub(super) count: u32,
}

pub(super) fn max_weights(description: &Description) -> Vec<f32> {
    description.groups.iter().map(|group| group.precision.params.max()).collect()
}

impl CpuOptimizer {
    /// Checks the description and allocates everything.
    #[inline(never)]
    pub fn new(description: Description) -> Result<Self> {
        Self::allocate(description, OnCpu::run::<tile::Fast>)
    }

    /// A step in which borrowed tensors are updated in place. One that is not listed has no
    /// gradient in this step. An owned tensor may be listed too, for its mask.
    ///
    /// ```
    /// use fusestep::{CpuOptimizer, Description, Lent, Sgd, Storage, Tensor};
    ///
    /// let mut description = Description::new(Sgd { lr: 0.5, ..Sgd::default() });
    /// let id = description.add_tensor(Tensor::new("w", [2]).storage(Storage::Borrowed));
    /// let mut optimizer = CpuOptimizer::new(description)?;
    /// let (mut weights, mut grads) = ([1.0_f32, 2.0], [2.0_f32, 2.0]);
    /// optimizer.step_lent([Lent::new(id).weights(&mut weights).grads(&mut grads)])?;
    /// assert_eq!(weights, [0.0, 1.0]);
    /// # Ok::<(), fusestep::Error>(())
    /// ```
    pub fn step_lent<'a>(&mut self, lent: impl IntoIterator<Item = Lent<'a>>) -> Result<Report> {
        (self.backend.run)(&mut self.backend, self.setup.whole()?, lent.into_iter().collect())?;
        Ok(self.backend.status.report())
    }
}

impl Reference {
    /// The reference for `description`. It owns every tensor, and keeps weights and state in
    /// f64 whatever their formats; gradients are rounded as described.
    pub fn new(mut description: Description) -> Result<Self> {
        let max_weights = max_weights(&description);
        for group in &mut description.groups {
            group.precision = Precision { grads: group.precision.grads, ..Precision::default() };
        }
        for tensor in &mut description.tensors {
            tensor.storage = Storage::Owned;
        }
        let mut reference = Self::allocate(description, OnCpu::run::<reference::Exact>)?;
        reference.backend.histories = vec![History::default(); reference.backend.records.len()];
        reference.backend.max_weights = max_weights;
        Ok(reference)
    }

    pub(crate) fn history(&self, id: TensorId) -> &History {
        &self.backend.histories[id.0]
    }
}

impl<T: Float> Optimizer<OnCpu<T>> {
    fn allocate(description: Description, run: Run<T>) -> Result<Self> {
        description.check()?;
        let record = |tensor: &Tensor| Record { name_hash: name_hash(&tensor.name), count: 0 };
        let backend = OnCpu {
            store: Store::new(&description)?,
            records: description.tensors.iter().map(record).collect(),
            masks: vec![None; description.tensors.len()],
            status: Status::new(&description.options),
            max_weights: max_weights(&description),
            level: Level::new(),
            run,
            histories: Vec::new(),
        };
        Self::start(description, backend)
    }

    /// Grows, prunes or reorders the rows of `ids`, which must have equally many. New row `i`
    /// continues old row `origins[i]`, or starts with zero weights and new state if that is
    /// [`FRESH_ROW`]. Any other origin out of range starts fresh too, and is
    /// [reported](Report::invalid_rows). A mask of the old length must be replaced.
    pub fn resize_rows(&mut self, ids: &[TensorId], origins: &[u32]) -> Result<()> {
        block_on(self.backend.resize(&mut self.setup, ids, origins))
    }
}

impl<T: Float> OnCpu<T> {
    /// Whether the array is held as `T` where the description says f32.
    fn is_widened(description: &Description, span: &Span) -> bool {
        size_of::<T>() != 4
            && description.coding(span.tensor, span.array) == Coding::Float(Format::F32)
    }
}

impl<T: Float> Backend for OnCpu<T> {}

impl<T: Float> Engine for OnCpu<T> {
    fn changed(&mut self, _: Change) {}

    fn step(&mut self, setup: &Setup) -> Result<()> {
        (self.run)(self, setup, Vec::new())?;
        for (index, history) in self.histories.iter_mut().enumerate() {
            history.observe(&self.store, &setup.description, TensorId(index));
        }
        Ok(())
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }

    fn held_bytes(&self) -> u64 {
        self.store.bytes()
    }

    fn check_access(
        &self,
        description: &Description,
        id: TensorId,
        array: Array,
        _: bool,
    ) -> Result<()> {
        let tensor = description.tensor(id)?;
        if tensor.storage.borrows(array) {
            return Err(tensor
                .invalid(format!("its {} are borrowed, so only you hold them", array.label())));
        }
        Ok(())
    }

    async fn read(
        &self,
        description: &Description,
        spans: &[Span],
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        for span in spans {
            let bytes = self.store.span(description, span);
            if Self::is_widened(description, span) {
                let values: Vec<f32> =
                    store::cast::<T>(bytes).iter().map(|&value| value.into() as f32).collect();
                sink(bytemuck::cast_slice(&values))?;
            } else {
                sink(bytes)?;
            }
        }
        Ok(())
    }

    fn write(&mut self, description: &Description, span: &Span, bytes: &[u8]) -> Result<()> {
        if let (Array::Weights, Some(history)) = (span.array, self.histories.get_mut(span.tensor.0))
        {
            history.restart(span, bytes);
        }
        let target = self.store.span_mut(description, span);
        if Self::is_widened(description, span) {
            for (value, bytes) in store::cast_mut::<T>(target).iter_mut().zip(bytes.as_chunks().0) {
                *value = f32::from_le_bytes(*bytes).into();
            }
        } else {
            target.copy_from_slice(bytes);
        }
        Ok(())
    }

    async fn read_status(&self) -> Result<Status> {
        Ok(self.status)
    }

    fn write_status(&mut self, status: &Status) -> Result<()> {
        self.status = *status;
        Ok(())
    }

    async fn read_counts(&self, tensors: Range<usize>) -> Result<Vec<u32>> {
        Ok(self.records[tensors].iter().map(|record| record.count).collect())
    }

    fn write_counts(&mut self, first_tensor: usize, counts: &[u32]) -> Result<()> {
        for (record, &count) in self.records[first_tensor..].iter_mut().zip(counts) {
            record.count = count;
        }
        Ok(())
    }

    async fn resize(&mut self, setup: &mut Setup, ids: &[TensorId], origins: &[u32]) -> Result<()> {
        let old = &setup.description;
        let resized = old.resized(ids, origins.len() as u64)?;
        self.store.gather(old, &resized, ids, origins)?;
        if let Some(first) = ids.first() {
            let rows = old.tensors[first.0].rows();
            let invalid =
                origins.iter().filter(|&&row| row != FRESH_ROW && u64::from(row) >= rows).count();
            let status = &mut self.status;
            status.invalid_rows = saturate(u64::from(status.invalid_rows) + invalid as u64);
        }
        for id in ids {
            if let Some(history) = self.histories.get_mut(id.0) {
                history.gather(&old.tensors[id.0], origins);
            }
        }
        setup.description = resized;
        Ok(())
    }

    fn write_mask(&mut self, id: TensorId, visible: Option<&[u32]>) -> Result<()> {
        self.masks[id.0] = visible.map(<[u32]>::to_vec);
        Ok(())
    }
}

impl<T> std::fmt::Debug for OnCpu<T> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("OnCpu").field("status", &self.status).finish_non_exhaustive()
    }
}
