//! Puts the average in the place of the weights, or the weights back. Twin: `shaders/swap.wgsl`.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::backend::OnCpu;
use super::job::{complete, each_batch, whole_tensors};
use super::lent::Lent;
use super::store::CpuHome;
use super::vector::Vector;
use crate::error::Result;
use crate::math::simd::{LANES, Order};
use crate::model::layout::PerArray;
use crate::optimizer::engine::Swap;
use crate::optimizer::run::Run;

impl OnCpu {
    pub(super) fn swap_lent(
        &mut self,
        run: &Run<CpuHome>,
        swap: Swap,
        lent: Vec<Lent>,
    ) -> Result<()> {
        let (description, level) = (&run.description, self.level);
        let jobs = whole_tensors(description, lent)?;
        jobs.iter()
            .zip(&description.tensors)
            .try_for_each(|(job, tensor)| job.check_reaches_weights(tensor))?;
        each_batch(&mut complete(jobs, run, &mut self.store), |batch| {
            for job in batch {
                let PerArray([weights, .., average, stash]) = &mut job.arrays;
                if swap == Swap::Back {
                    weights.copy_from_slice(stash);
                    continue;
                }
                stash.copy_from_slice(weights);
                let format =
                    description.group_of(&description.tensors[job.part.position]).precision.params;
                dispatch!(level, simd => for index in 0..job.len.div_ceil(LANES) {
                    let vector = Vector::<_, true> { simd, index, ahead: 0 };
                    let average = vector.wide(average);
                    // An element that has no average yet keeps its weight.
                    let has_average = average.to_bits().simd_ne(0);
                    vector.store(format, Order::Plain, weights, average, None, Some(has_average));
                });
            }
        });
        Ok(())
    }
}
