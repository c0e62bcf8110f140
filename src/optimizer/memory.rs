//! Large zeroed allocations that fail cleanly.

#[cfg(not(target_family = "wasm"))]
pub(crate) type Memory = memmap2::MmapMut;

/// One mapping, so that the kernel can refuse a request that the machine cannot hold.
#[cfg(not(target_family = "wasm"))]
pub(crate) fn zeroed(bytes: u64) -> Option<Memory> {
    let memory = Memory::map_anon(bytes.try_into().ok()?).ok()?;
    // Only advice: huge pages save TLB misses, and the step works without them.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Some(memory)
}

#[cfg(target_family = "wasm")]
pub(crate) type Memory = bytemuck::BoxBytes;

#[cfg(target_family = "wasm")]
pub(crate) fn zeroed(bytes: u64) -> Option<Memory> {
    let words = bytemuck::try_zeroed_slice_box::<u64>(bytes.div_ceil(8).try_into().ok()?).ok()?;
    Some(words.into())
}
