//! Large zeroed allocations that fail cleanly, and when to give their memory back.

use std::ops::DerefMut;

/// It starts at a cache line.
pub(crate) type Memory = Box<dyn DerefMut<Target = [u8]> + Send + Sync>;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

pub(crate) fn zeroed(bytes: u64) -> Option<Memory> {
    let bytes = usize::try_from(bytes).ok()?;
    // A mapping is zero without being written, and goes back to the system when it is dropped.
    #[cfg(not(target_family = "wasm"))]
    if bytes >= 1 << 20 {
        let memory = memmap2::MmapMut::map_anon(bytes).ok()?;
        // Only advice: huge pages save TLB misses, and the step works without them.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        return Some(Box::new(memory));
    }
    let lines =
        bytemuck::try_zeroed_slice_box::<CacheLine>(bytes.div_ceil(size_of::<CacheLine>())).ok()?;
    Some(Box::new(bytemuck::BoxBytes::from(lines)))
}

/// Whether the machine would grant that many bytes at once. A browser cannot be asked.
pub(crate) fn could_hold(bytes: u64) -> bool {
    // Asking takes two system calls, which small requests are spared.
    cfg!(target_family = "wasm") || bytes < 1 << 24 || zeroed(bytes).is_some()
}

/// How much of one allocation tensors use.
#[derive(Clone, Copy)]
pub(crate) struct Usage {
    pub used: u64,
    pub size: u64,
}

/// Which of one lot's allocations to empty, by moving their tensors to a new one. None is, until
/// the unused bytes pass a twelfth of the used ones. So each byte moves only a few times, however
/// many tensors are removed one by one.
pub(crate) fn wasteful<T>(
    allocations: impl Iterator<Item = (T, Usage)> + Clone,
) -> impl Iterator<Item = T> {
    const HARMLESS_BYTES: u64 = 256 << 10;
    let total =
        |part: fn(Usage) -> u64| allocations.clone().map(|(_, usage)| part(usage)).sum::<u64>();
    let (used, size) = (total(|usage| usage.used), total(|usage| usage.size));
    let is_due = size > used + used / 12 + HARMLESS_BYTES;
    allocations
        .filter(move |(_, Usage { used, size })| is_due && *size > used + used / 24)
        .map(|(id, _)| id)
}
