//! Any bytes are refused as a case, or run.
#![no_main]

use fusestep::{CpuOptimizer, Result, replay::Case};

fn replay(bytes: &[u8]) -> Result<()> {
    let case = Case::parse(bytes)?;
    let mut optimizer = CpuOptimizer::new(case.description())?;
    case.write_weights(&mut optimizer)?;
    if case.steps() <= 20 {
        case.run(&mut optimizer)?.to_string();
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(replay(bytes)));
