//! Puts other weights in the place of those that train, or those back. Twin: `shaders/swap.wgsl`.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::backend::OnCpu;
use super::job::{complete, each_batch, whole_tensors};
use super::lent::Lent;
use super::store::CpuHome;
use super::vector::Vector;
use crate::error::Result;
use crate::math::simd::{LANES, Order};
use crate::model::layout::{Array, PerArray};
use crate::optimizer::run::{Run, Swap};

impl OnCpu {
    pub(super) fn swap_lent(
        &mut self,
        run: &Run<CpuHome>,
        swap: Swap,
        lent: Vec<Lent>,
    ) -> Result<()> {
        let (description, level) = (&run.description, self.level);
        let mut jobs = whole_tensors(description, lent)?;
        for (job, (_, tensor, record)) in jobs.iter_mut().zip(run.tensors()) {
            job.len *= usize::from(record.is_stashed);
            job.check_reaches_weights(tensor)?;
        }
        each_batch(&mut complete(jobs, run, &mut self.store), |batch| {
            for job in batch {
                let evaluation =
                    run.evaluation(job.part.position).filter(|_| swap == Swap::Evaluation);
                let source = evaluation.map_or(Array::Average, |of| Array::State(of.slot));
                let source = std::mem::take(&mut job.arrays[source]);
                let PerArray([weights, .., master, _, stash]) = &mut job.arrays;
                if swap == Swap::Back {
                    weights.copy_from_slice(stash);
                    continue;
                }
                stash.copy_from_slice(weights);
                let format =
                    description.group_of(&description.tensors[job.part.position]).precision.params;
                dispatch!(level, simd => for index in 0..job.len.div_ceil(LANES) {
                    let vector = Vector::<_, true> { simd, index, ahead: 0 };
                    let mut values = vector.wide(source);
                    // An element that has no average or iterate yet keeps its weight.
                    let has_started = values.to_bits().simd_ne(0);
                    if let Some(evaluation) = evaluation {
                        let master = (!master.is_empty()).then_some(&**master);
                        let weight = vector.load_weights(format, Order::Plain, weights, master);
                        values = evaluation.weight(weight, values, format.max_weight());
                    }
                    vector.store(format, Order::Plain, weights, values, None, Some(has_started));
                });
            }
        });
        Ok(())
    }
}
