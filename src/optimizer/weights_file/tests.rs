//! A file that changes at each possible moment of a load.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::export::ExportOptions;
use super::file::WeightsFile;
use crate::cpu::backend::CpuOptimizer;
use crate::error::{Error, Result};
use crate::files::source::{Source, changed};
use crate::model::description::Description;
use crate::model::tensor::Tensor;
use crate::rules::sgd::Sgd;

/// Counts as changed once it has been read a number of times.
struct Rewritten<'a> {
    bytes: &'a [u8],
    reads: AtomicUsize,
    reads_before: usize,
}

impl Source for Rewritten<'_> {
    fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn can_change(&self) -> bool {
        true
    }

    fn check_unchanged(&self) -> Result<()> {
        let has_changed = self.reads.load(Ordering::Relaxed) > self.reads_before;
        if has_changed { Err(changed("read it".into())) } else { Ok(()) }
    }

    fn read<'a>(&'a self, range: Range<u64>, _: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        self.reads.fetch_add(1, Ordering::Relaxed);
        Ok(&self.bytes[range.start as usize..range.end as usize])
    }
}

fn filled(weight: f32) -> CpuOptimizer {
    let mut description = Description::new(Sgd::default());
    let add = |name: u32| description.add_tensor(Tensor::new(name.to_string(), [3]));
    let ids: Vec<_> = (0..20).map(add).collect();
    let mut optimizer = CpuOptimizer::new(description).unwrap();
    ids.into_iter().for_each(|id| optimizer.write_weights(id, &[weight; 3]).unwrap());
    optimizer
}

fn exported(optimizer: &CpuOptimizer) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    optimizer.export_weights_to(&mut bytes, ExportOptions::default()).map(|()| bytes)
}

#[test]
fn a_rewritten_file_never_leaves_a_mix_that_trains() {
    let [bytes, own] = [1.0, 2.0].map(|weight| exported(&filled(weight)).unwrap());
    let mut outcomes = [0; 3];
    for reads_before in 0..50 {
        let source = Rewritten { bytes: &bytes, reads: 0.into(), reads_before };
        let mut optimizer = filled(2.0);
        match optimizer.load_weights_from(&WeightsFile::whole(source, "").unwrap()) {
            Ok(()) => {
                assert!(exported(&optimizer).unwrap() == bytes);
                outcomes[0] += 1;
            }
            Err(Error::HalfLoaded(_)) => {
                assert!(matches!(optimizer.step(), Err(Error::HalfLoaded(_))));
                assert!(matches!(exported(&optimizer), Err(Error::HalfLoaded(_))));
                outcomes[1] += 1;
            }
            Err(_) => {
                assert!(exported(&optimizer).unwrap() == own);
                outcomes[2] += 1;
            }
        }
    }
    assert!(!outcomes.contains(&0), "{outcomes:?}");
}
