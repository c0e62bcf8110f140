//! Puts a check's tensors into buffers as a host program would, with guard words between them.

use crate::error::Result;
use crate::gpu::backend::GpuOptimizer;
use crate::gpu::device::Gpu;
use crate::gpu::range::BufferRange;
use crate::model::description::Description;
use crate::model::tensor::Storage;
use crate::validate::compare::comparison::Difference;

/// What the words around borrowed tensors hold. It is a NaN in every format.
const GUARD: u32 = 0x7fff_7fff;

/// Where the weights and gradients of a [`Check`](super::Check) lie on a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// In the optimizer's own buffers.
    #[default]
    Owned,
    /// In one buffer of weights and one of gradients, at offsets that rule out vector accesses.
    Unaligned,
    /// In one buffer, so that weights and gradients share a binding.
    OneBuffer,
    /// The same, at offsets that rule out vector accesses.
    OneBufferUnaligned,
    /// In one buffer, with all weights before all gradients. If that is larger than a binding, they
    /// get a binding each.
    Apart,
    /// In two buffers for each tensor.
    Separate,
    /// In a buffer for each tensor's gradients, while the optimizer owns the weights.
    SeparateGrads,
}

impl Placement {
    pub(super) fn name(self) -> Option<&'static str> {
        Some(match self {
            Self::Owned => return None,
            Self::Unaligned => "unaligned",
            Self::OneBuffer => "one buffer",
            Self::OneBufferUnaligned => "one buffer, unaligned",
            Self::Apart => "one buffer, apart",
            Self::Separate => "separate buffers",
            Self::SeparateGrads => "separate gradients",
        })
    }

    pub(super) fn storage(self) -> Storage {
        match self {
            Self::Owned => Storage::Owned,
            Self::SeparateGrads => Storage::BorrowedGrads,
            _ => Storage::Borrowed,
        }
    }

    /// Which buffer holds a tensor's weights (role 0) or gradients (role 1).
    fn buffer(self, tensor: usize, role: usize) -> usize {
        match self {
            Self::Unaligned => role,
            Self::Separate => 2 * tensor + role,
            Self::SeparateGrads => tensor,
            _ => 0,
        }
    }
}

/// The buffers that an optimizer has borrowed. For each word, whether it is a guard.
pub(super) struct Loan(Vec<(wgpu::Buffer, Vec<bool>)>);

impl Loan {
    /// Makes buffers for the borrowed tensors, and binds them.
    pub fn new(placement: Placement, optimizer: &mut GpuOptimizer) -> Result<Self> {
        let (gpu, description): (Gpu, Description) =
            (optimizer.gpu().clone(), optimizer.description().clone());
        let roles = match placement.storage() {
            Storage::Owned => 0..0,
            Storage::BorrowedGrads => 1..2,
            Storage::Borrowed => 0..2,
        };
        let mut arrays = Vec::new();
        for (index, (id, tensor)) in description.tensors().enumerate() {
            let precision = description.group_of(tensor).precision;
            let size = |role: usize| [precision.params, precision.grads][role].size();
            arrays.extend(
                roles
                    .clone()
                    .map(|role| (role, index, id, tensor.elements() as usize * size(role))),
            );
        }
        if placement == Placement::Apart {
            arrays.sort_by_key(|&(role, ..)| role);
        }

        let unaligned = matches!(placement, Placement::Unaligned | Placement::OneBufferUnaligned);
        let (mut guards, mut places) = (Vec::<Vec<bool>>::new(), Vec::new());
        for (role, index, id, bytes) in arrays {
            let buffer = placement.buffer(index, role);
            guards.resize(guards.len().max(buffer + 1), Vec::new());
            let words = &mut guards[buffer];
            words.resize(words.len().next_multiple_of(4) + usize::from(unaligned), true);
            places.push((role, id, buffer, 4 * words.len() as u64, bytes as u64));
            words.resize(words.len() + bytes.div_ceil(4), false);
            words.extend([true; 4]);
        }
        let create = |guards: Vec<bool>| Ok((gpu.filled(&vec![GUARD; guards.len()])?, guards));
        let buffers: Vec<_> = guards.into_iter().map(create).collect::<Result<_>>()?;
        for (role, id, buffer, offset, bytes) in places {
            let range = BufferRange::new(&buffers[buffer].0, offset, bytes);
            match role {
                0 => optimizer.bind_weights(id, range)?,
                _ => optimizer.bind_grads(id, Some(range))?,
            }
        }
        Ok(Self(buffers))
    }

    /// A difference if any guard word has changed.
    pub async fn check_guards(&self, gpu: &Gpu) -> Result<Option<Difference>> {
        let ranges: Vec<_> = self.0.iter().map(|(buffer, _)| BufferRange::whole(buffer)).collect();
        let (mut guards, mut changed) = (self.0.iter().flat_map(|(_, guards)| guards), 0);
        let count = |bytes: &[u8]| {
            let words = bytes.as_chunks().0.iter().zip(&mut guards);
            changed +=
                words.filter(|&(&word, &guard)| guard && u32::from_le_bytes(word) != GUARD).count();
            Ok(())
        };
        gpu.download(&ranges, count).await?;
        Ok((changed > 0).then(|| {
            Difference::of("buffers", "changed words between tensors", changed as f64, 0.0, 0.0)
        }))
    }
}
