//! Any bytes are refused as a file of weights, or load and export again.
#![no_main]

use fusestep::{CpuOptimizer, Description, ExportOptions, Result, Sgd, Tensor, WeightsFile};

fn round_trip(bytes: &[u8]) -> Result<()> {
    let file = WeightsFile::from_bytes(bytes)?;
    let mut description = Description::new(Sgd::default());
    // The others are copied from the base.
    for stored in file.tensors().iter().step_by(2) {
        description.add_tensor(Tensor::new(stored.name(), stored.shape()));
    }
    let mut optimizer = CpuOptimizer::new(description)?;
    optimizer.load_matching_weights(&file)?;
    let (mut exported, base) = (Vec::new(), Some(&file));
    optimizer.export_weights_to(&mut exported, ExportOptions { base, ..Default::default() })?;
    assert_eq!(WeightsFile::from_bytes(exported).unwrap().tensors().len(), file.tensors().len());
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(round_trip(bytes)));
