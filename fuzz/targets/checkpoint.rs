//! Any bytes are refused as a checkpoint, or load, convert, step and save again.
#![no_main]

use fusestep::{Checkpoint, CpuOptimizer, LoadOptions, Reference, Result, Weights};

fn resume(bytes: &[u8]) -> Result<()> {
    let checkpoint = Checkpoint::from_bytes(bytes)?;
    let description = checkpoint.description();
    // A tensor without state or saved weights may claim any size.
    if description.elements() > 1 << 16 {
        return Ok(());
    }
    let mut optimizer = CpuOptimizer::new(description.clone())?;
    optimizer.load_from(&checkpoint, LoadOptions::default())?;
    optimizer.step().unwrap();
    let mut saved = Vec::new();
    optimizer.save_to(&mut saved, Weights::Owned).unwrap();
    Checkpoint::from_bytes(saved).unwrap();
    // The reference is wider than any format, so this converts.
    Reference::new(description.clone())?.load_from(&checkpoint, LoadOptions::default())
}

/// Gives the file the checksum that its arrays need, without which no mutation would get far.
fn with_good_checksum(bytes: &[u8]) -> Option<Vec<u8>> {
    let arrays = safetensors::SafeTensors::deserialize(bytes).ok()?;
    let stored = arrays.tensor("checksum").ok()?;
    let start = stored.data().as_ptr().addr() - bytes.as_ptr().addr();
    let others = arrays.iter().filter(|(key, _)| *key != "checksum");
    let sums = others.map(|(key, array)| crc32fast::hash(&[array.data(), key.as_bytes()].concat()));
    let checksum = sums.fold(0, u32::wrapping_add).to_le_bytes();
    Some([&bytes[..start], &checksum, bytes.get(start + 4..)?].concat())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    drop(resume(&with_good_checksum(bytes).unwrap_or_default()));
    // Version 1 has one CRC of all that comes before it.
    let body = &bytes[..bytes.len().saturating_sub(4)];
    drop(resume(&[body, &crc32fast::hash(body).to_le_bytes()].concat()));
});
