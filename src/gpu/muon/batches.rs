//! Sorts the matrices of a step into batches of one shape, each of which fits the scratch memory.

use rustc_hash::FxHashMap;

use crate::error::Result;
use crate::gpu::device::Gpu;
use crate::model::tensor::Tensor;
use crate::rules::iteration::{Iteration, LARGE_SLOTS, SLOT_BYTES};

/// The most workgroups along one side of a dispatch.
const MAX_MATRICES: usize = 65535;

/// Matrices that go through the iteration together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::gpu) struct Batch {
    pub shape: [usize; 2],
    pub iteration: Iteration,
    pub matrices: usize,
}

/// Kernels work in blocks of 4 × 4.
pub(super) fn padded(len: usize) -> usize {
    len.next_multiple_of(4)
}

/// The bytes of one matrix in `slot`.
pub(super) fn matrix_bytes(shape: [usize; 2], slot: usize) -> u64 {
    let [rows, columns] = shape.map(|len| padded(len) as u64);
    4 * if slot < LARGE_SLOTS { rows * columns } else { rows.min(columns).pow(2) }
}

/// Refuses a matrix that the iteration could not bind.
pub(in crate::gpu) fn check_fits(gpu: &Gpu, tensor: &Tensor) -> Result<()> {
    let (bytes, limit) = (matrix_bytes(tensor.matrix_shape(), 0), gpu.binding_limit());
    match bytes <= limit {
        true => Ok(()),
        false => Err(tensor.invalid(format!(
            "muon needs it in one binding of {bytes} bytes, and this device's hold {limit}; give it another rule, or the device a higher `max_storage_buffer_binding_size`"
        ))),
    }
}

/// Where a matrix is while its batch is iterated.
#[derive(Clone, Copy)]
pub(in crate::gpu) struct Place {
    pub batch: usize,
    /// What `scratch_places` in the shader reads.
    pub words: [u32; 4],
}

#[derive(Default)]
pub(in crate::gpu) struct Batches {
    pub list: Vec<Batch>,
    /// By the tensor's position.
    pub places: FxHashMap<usize, Place>,
}

impl Batches {
    /// `matrices` has the position, shape and iteration of each. All have passed [`check_fits`].
    pub fn new(gpu: &Gpu, matrices: impl Iterator<Item = (usize, [usize; 2], Iteration)>) -> Self {
        let (mut kinds, mut numbers) = (Vec::new(), FxHashMap::default());
        for (position, shape, iteration) in matrices {
            let number = *numbers.entry((shape, iteration.key())).or_insert_with(|| {
                kinds.push((shape, iteration, Vec::new()));
                kinds.len() - 1
            });
            kinds[number].2.push(position);
        }
        let mut batches = Self::default();
        for (shape, iteration, positions) in kinds {
            let fit = |(slot, bytes): (usize, u64)| {
                (bytes.min(gpu.binding_limit()) / matrix_bytes(shape, slot)).max(1) as usize
            };
            let most = (0..).zip(SLOT_BYTES).map(fit).fold(MAX_MATRICES, usize::min);
            // Equal batches keep more of the device busy than full ones and a small rest.
            let len = positions.len().div_ceil(positions.len().div_ceil(most));
            for members in positions.chunks(len) {
                for (index, &position) in members.iter().enumerate() {
                    let first = index * (matrix_bytes(shape, 0) / 4) as usize;
                    let words = [first, shape[1], padded(shape[1]), 0].map(|word| word as u32);
                    batches.places.insert(position, Place { batch: batches.list.len(), words });
                }
                batches.list.push(Batch { shape, iteration, matrices: members.len() });
            }
        }
        batches
    }
}
