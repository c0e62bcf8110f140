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

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Without a matching checksum, no mutation would get past the header.
    let body = &bytes[..bytes.len().saturating_sub(4)];
    drop(resume(&[body, &crc32fast::hash(body).to_le_bytes()].concat()));
});
