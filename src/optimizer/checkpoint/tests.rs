//! A file that changes at each possible moment of a load.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::pairs::LoadOptions;
use super::saved::{Checkpoint, Weights};
use crate::cpu::backend::CpuOptimizer;
use crate::error::{Error, Result};
use crate::files::source::Source;
use crate::model::description::Description;
use crate::model::tensor::Tensor;
use crate::rules::adam::Adam;

/// Gives `before` for the first reads, and `after` from then on.
struct Rewritten<'a> {
    before: &'a [u8],
    after: &'a [u8],
    reads: AtomicUsize,
    reads_before: usize,
}

impl Source for Rewritten<'_> {
    fn size(&self) -> u64 {
        self.before.len() as u64
    }

    fn can_change(&self) -> bool {
        true
    }

    fn read<'a>(&'a self, range: Range<u64>, _: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        let is_early = self.reads.fetch_add(1, Ordering::Relaxed) < self.reads_before;
        let bytes = if is_early { self.before } else { self.after };
        Ok(&bytes[range.start as usize..range.end as usize])
    }
}

fn stepped(grad: f32) -> CpuOptimizer {
    let mut description = Description::new(Adam::default());
    let add = |name: u32| description.add_tensor(Tensor::new(name.to_string(), [3]));
    let ids: Vec<_> = (0..20).map(add).collect();
    let mut optimizer = CpuOptimizer::new(description).unwrap();
    ids.into_iter().for_each(|id| optimizer.write_grads(id, &[grad; 3]).unwrap());
    optimizer.step().unwrap();
    optimizer
}

fn saved(optimizer: &CpuOptimizer) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    optimizer.save_to(&mut bytes, Weights::Auto).map(|()| bytes)
}

#[test]
fn a_rewritten_file_never_leaves_a_mix_that_trains() {
    let [before, after, own] = [1.0, -2.0, 3.0].map(|grad| saved(&stepped(grad)).unwrap());
    let mut outcomes = [0; 3];
    for reads_before in 0..200 {
        let source = Rewritten { before: &before, after: &after, reads: 0.into(), reads_before };
        let mut optimizer = stepped(3.0);
        let loaded = Checkpoint::unverified(source)
            .and_then(|checkpoint| optimizer.load_from(&checkpoint, LoadOptions::default()));
        match loaded {
            Ok(()) => {
                assert!([&before, &after].contains(&&saved(&optimizer).unwrap()));
                outcomes[0] += 1;
            }
            Err(Error::HalfLoaded(_)) => {
                assert!(matches!(optimizer.step(), Err(Error::HalfLoaded(_))));
                assert!(matches!(optimizer.step_lent([]), Err(Error::HalfLoaded(_))));
                assert!(matches!(saved(&optimizer), Err(Error::HalfLoaded(_))));
                let whole = Checkpoint::from_bytes(&after).unwrap();
                optimizer.load_from(&whole, LoadOptions::default()).unwrap();
                assert!(saved(&optimizer).unwrap() == after);
                outcomes[1] += 1;
            }
            Err(_) => {
                assert!(saved(&optimizer).unwrap() == own);
                outcomes[2] += 1;
            }
        }
    }
    assert!(!outcomes.contains(&0), "{outcomes:?}");
}
