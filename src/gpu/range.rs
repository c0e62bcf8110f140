//! Ranges of buffers, and the checks on those that a caller lends.

use crate::error::{Error, Result};
use crate::model::tensor::Tensor;

/// The largest alignment that a device may ask of a binding's offset.
pub(super) const ALIGNMENT: u64 = 256;

/// Some bytes of a buffer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BufferRange {
    /// The buffer.
    pub buffer: wgpu::Buffer,
    /// The first byte. In a range that you lend, any multiple of 4.
    pub offset: u64,
    /// The length in bytes.
    pub size: u64,
}

impl BufferRange {
    /// `size` bytes from `offset`.
    pub fn new(buffer: &wgpu::Buffer, offset: u64, size: u64) -> Self {
        Self { buffer: buffer.clone(), offset, size }
    }

    /// All of `buffer`.
    pub fn whole(buffer: &wgpu::Buffer) -> Self {
        Self::new(buffer, 0, buffer.size())
    }

    /// The range as a binding, for a bind group of your own. wgpu has no empty binding, so an
    /// empty range binds the rest of its buffer.
    pub fn binding(&self) -> wgpu::BufferBinding<'_> {
        wgpu::BufferBinding {
            buffer: &self.buffer,
            offset: self.offset,
            size: wgpu::BufferSize::new(self.size),
        }
    }

    /// The end of the range's last word.
    pub(super) fn end(&self) -> u64 {
        self.offset + self.size.next_multiple_of(4)
    }

    /// Checks that a kernel can use the range as `tensor`'s `what`.
    pub(super) fn check(&self, tensor: &Tensor, what: &str) -> Result<()> {
        let Self { buffer, offset, size } = self;
        self.check_usage(tensor, what, wgpu::BufferUsages::STORAGE)?;
        if !offset.is_multiple_of(4) {
            return Err(tensor.invalid(format!(
                "the range of its {what} starts at byte {offset}, which is not a multiple of 4"
            )));
        }
        let end = size.checked_next_multiple_of(4).and_then(|size| size.checked_add(*offset));
        if end.is_none_or(|end| end > buffer.size()) {
            return Err(tensor.invalid(format!(
                "the range of its {what}, {size} bytes from {offset} in whole words, runs past the end of a buffer of {} bytes",
                buffer.size()
            )));
        }
        Ok(())
    }

    pub(super) fn check_usage(
        &self,
        tensor: &Tensor,
        what: &str,
        usage: wgpu::BufferUsages,
    ) -> Result<()> {
        match usage.difference(self.buffer.usage()).iter_names().next() {
            Some((name, _)) => {
                Err(tensor.invalid(format!("the buffer of its {what} lacks the usage {name}")))
            }
            None => Ok(()),
        }
    }

    /// A 16-bit tensor of odd length may be given with or without the spare half of its last word.
    pub(super) fn check_size(&self, tensor: &Tensor, what: &'static str, bytes: u64) -> Result<()> {
        if self.size == bytes.next_multiple_of(4) {
            Ok(())
        } else {
            tensor.check_len(what, bytes, self.size)
        }
    }
}

/// A lent range, for [`check_overlap`].
pub(super) struct Claim<'a> {
    pub range: &'a BufferRange,
    pub tensor: &'a Tensor,
    pub what: &'static str,
    /// Ranges that are only read may overlap each other.
    pub written: bool,
}

pub(super) fn check_overlap(claims: &[Claim]) -> Result<()> {
    let mut buffers = rustc_hash::FxHashMap::default();
    let mut order = Vec::with_capacity(claims.len());
    for (index, Claim { range, .. }) in
        claims.iter().enumerate().filter(|(_, claim)| claim.range.size > 0)
    {
        let next = buffers.len() as u32;
        order.push((*buffers.entry(&range.buffer).or_insert(next), range.offset, index as u32));
    }
    order.sort_unstable();
    for in_buffer in order.chunk_by(|a, b| a.0 == b.0) {
        // The read range and the written range that reach furthest so far.
        let mut furthest: [Option<&Claim>; 2] = [None; 2];
        for claim in in_buffer.iter().map(|&(.., index)| &claims[index as usize]) {
            let clashes = |earlier: &&Claim| {
                earlier.range.end() > claim.range.offset && (earlier.written || claim.written)
            };
            if let Some(earlier) = furthest.into_iter().flatten().find(clashes) {
                let [first, second] = [earlier, claim]
                    .map(|claim| format!("{} of tensor {:?}", claim.what, claim.tensor.name));
                return Err(Error::Overlap { first, second });
            }
            let slot = &mut furthest[usize::from(claim.written)];
            slot.take_if(|earlier| earlier.range.end() < claim.range.end());
            slot.get_or_insert(claim);
        }
    }
    Ok(())
}
