//! How much work one workgroup takes.

/// How much one workgroup takes. Results do not depend on it, except for the last digits of the
/// gradient norm; `fusestep bench --tune` finds the fastest for a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KernelShape {
    /// The workgroup size: a power of two from 8 to 256.
    pub threads: u32,
    /// How many times each thread takes four elements: from 1 to 32.
    pub rounds: u32,
}

impl KernelShape {
    /// The default on a GPU.
    pub(crate) const HARDWARE: Self = Self { threads: 256, rounds: 4 };
    /// The default on a software adapter, which pays for every thread and every barrier.
    pub(crate) const SOFTWARE: Self = Self { threads: 8, rounds: 32 };

    /// Shaders keep a set of rounds in the bits of a word.
    pub(super) const MAX_ROUNDS: u32 = 32;

    /// The shape with up to `factor` times the rounds.
    pub(super) fn longer(self, factor: u32) -> Self {
        Self { rounds: (factor * self.rounds).min(Self::MAX_ROUNDS), ..self }
    }

    /// Twice the rounds, as far as the chunk's blocks fit workgroup memory.
    pub(super) fn for_blocks(self) -> Self {
        Self { rounds: self.longer(2).rounds.min(4096 / self.threads), ..self }
    }

    pub(super) fn chunk_elements(self) -> u64 {
        u64::from(self.threads * self.rounds * 4)
    }
}
