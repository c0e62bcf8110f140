//! Turns Burn's tensors into buffer ranges that a step can use.

use burn::backend::{DType, Shape, TensorMetadata};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::stream::StreamId;
use cubecl::wgpu::{AutoCompiler, WgpuResource, WgpuServer};
use cubecl_runtime::memory_management::ManagedMemoryId;
use cubecl_runtime::storage::ManagedResource;
use fusestep::BufferRange;
use rustc_hash::FxHashSet;

use crate::Error;
use crate::copies::Copies;
use crate::device::Handles;

/// Burn gives each new parameter a buffer of its own, which would cost a dispatch each. Those
/// below this size move once into Burn's shared pages.
const POOLED_BELOW_BYTES: u64 = 1 << 20;

/// A tensor's bytes. Burn neither moves nor reuses them while this lives.
pub(crate) struct Pinned {
    pub range: BufferRange,
    _resource: ManagedResource<WgpuResource>,
}

/// Gathers the ranges of one step, and the copies that must come before it.
///
/// Each of its calls to Burn waits for Burn's device thread, so use it on that thread.
pub(crate) struct Lender<'a> {
    handles: &'a Handles,
    streams: FxHashSet<StreamId>,
    lent_inputs: FxHashSet<ManagedMemoryId>,
    copies: Copies,
    sources: Vec<Pinned>,
}

impl<'a> Lender<'a> {
    pub fn new(handles: &'a Handles) -> Self {
        Self {
            handles,
            streams: FxHashSet::from_iter([StreamId::current()]),
            lent_inputs: FxHashSet::default(),
            copies: Copies::new(handles.client.properties().memory.alignment),
            sources: Vec::new(),
        }
    }

    /// Memory that nothing else can see: that of `weights`, or else of a tensor to replace it.
    ///
    /// Burn's allocator goes through all its tensors for each new one. So a small parameter that is
    /// shared in every step, as under `Learner`, takes turns with the `spare` that it last replaced.
    pub fn weights(
        &mut self,
        weights: &CubeTensor,
        is_new: bool,
        spare: &mut Option<CubeTensor>,
    ) -> Result<(Option<CubeTensor>, Pinned), Error> {
        let (is_small, shared) = (bytes(weights) < POOLED_BELOW_BYTES, is_shared(weights));
        let free = spare.take().filter(|spare| shared && !is_shared(spare));
        if !(shared && is_small && !is_new && is_plain(weights)) {
            return self.lend(weights, shared || (is_new && is_small));
        }
        *spare = Some(weights.clone());
        let Some(free) = free else { return self.lend(weights, true) };
        self.streams.extend([weights.handle.stream, free.handle.stream]);
        let (source, target) = (self.pin(weights)?, self.pin(&free)?);
        self.copies.add(source.range.clone(), &target.range);
        self.sources.push(source);
        Ok((Some(free), target))
    }

    /// The memory of a tensor that the step only reads. Autodiff gives the terms of a sum the same
    /// gradient, but a step's ranges may not overlap, so a second use gets a copy.
    pub fn input(&mut self, tensor: &CubeTensor) -> Result<Pinned, Error> {
        let repeated = !self.lent_inputs.insert(tensor.handle.memory.descriptor().id);
        Ok(self.lend(tensor, repeated)?.1)
    }

    /// A new tensor that will hold what `source` does.
    pub fn copy_of(
        &mut self,
        source: BufferRange,
        shape: Shape,
        dtype: DType,
    ) -> Result<(CubeTensor, Pinned), Error> {
        let Handles { client, cube, .. } = self.handles;
        let memory = client.empty(source.size as usize);
        let copy = CubeTensor::new_contiguous(client.clone(), cube.clone(), shape, memory, dtype);
        let pinned = self.pin(&copy)?;
        self.copies.add(source, &pinned.range);
        Ok((copy, pinned))
    }

    fn lend(
        &mut self,
        tensor: &CubeTensor,
        copy: bool,
    ) -> Result<(Option<CubeTensor>, Pinned), Error> {
        self.streams.insert(tensor.handle.stream);
        if !is_plain(tensor) {
            let contiguous = into_contiguous(tensor.clone());
            let pinned = self.pin(&contiguous)?;
            return Ok((Some(contiguous), pinned));
        }
        let source = self.pin(tensor)?;
        if !copy {
            return Ok((None, source));
        }
        let (copy, pinned) = self.copy_of(source.range.clone(), tensor.shape(), tensor.dtype)?;
        self.sources.push(source);
        Ok((Some(copy), pinned))
    }

    fn pin(&self, tensor: &CubeTensor) -> Result<Pinned, Error> {
        let resource =
            self.handles.client.get_resource::<WgpuServer<AutoCompiler>>(tensor.handle.clone())?;
        let WgpuResource { buffer, offset, .. } = resource.resource();
        Ok(Pinned { range: BufferRange::new(buffer, *offset, bytes(tensor)), _resource: resource })
    }

    /// Submits Burn's pending work on the lent tensors, and then the copies.
    pub fn submit(self) -> Result<(), Error> {
        for stream in self.streams {
            stream.executes(|| self.handles.client.flush())?;
        }
        self.copies.submit(&self.handles.gpu);
        Ok(())
    }
}

/// A binding is another thread's launch or a lazy read that has yet to see the old values.
fn is_shared(tensor: &CubeTensor) -> bool {
    !tensor.can_mut() || tensor.handle.memory.is_bound()
}

fn is_plain(tensor: &CubeTensor) -> bool {
    !tensor.meta.is_tiled() && tensor.is_contiguous()
}

fn bytes(tensor: &CubeTensor) -> u64 {
    (tensor.meta.shape().num_elements() * tensor.dtype.size()) as u64
}
