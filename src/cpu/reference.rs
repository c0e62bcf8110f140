//! The reference's loop: one element at a time, in f64, with every guard.

use std::ops::Range;

use fearless_simd::Level;

use super::job::Job;
use super::measure::{exact_totals, grad_at};
use super::store::{cast, cast_mut};
use super::task::{Particulars, Task, Updater};
use crate::formats::format::Format;
use crate::model::description::Group;
use crate::model::layout::PerArray;
use crate::model::options::StepOptions;
use crate::rules::declaration::{ForKernel, Kernel, Values};
use crate::step::totals::Totals;

pub(super) struct Exact {
    task: Task<f64>,
    group: Group,
    zeroes_grads: bool,
}

struct Run<'a, 'job>(&'a Exact, &'a mut Job<'job>, &'a [Range<usize>], &'a [f32]);

/// Zero bits mark an element that has no average yet.
fn next_average(old: f64, weight: f64, share: f64) -> f64 {
    let average = if old.to_bits() == 0 { weight } else { old + share * (weight - old) };
    if average == 0.0 { -0.0 } else { average }
}

impl ForKernel for Run<'_, '_> {
    type Output = u64;

    fn call<K: Kernel>(self) -> u64 {
        let Self(Exact { task, group, .. }, job, runs, column_rates) = self;
        let PerArray([weights, grads, first, second, third, _, average, _]) = &mut job.view;
        let mut arrays = [weights, first, second, third].map(|bytes| cast_mut::<f64>(bytes));
        let (average, mut non_finite) = (cast_mut::<f64>(average), 0);
        for index in runs.iter().cloned().flatten() {
            let grad = grad_at::<f64>(group.precision.grads, grads, index);
            if grad.is_finite() {
                let [weight, first, second, third] =
                    arrays.each_ref().map(|array| array.get(index).copied().unwrap_or(0.0));
                let rate = match column_rates {
                    [] => 1.0,
                    rates => rates[(job.start + index) % job.part.row_len].into(),
                };
                let x = task.apply::<K, f64>(
                    task.lr * rate,
                    grad,
                    Values { weight, first, second, third },
                );
                for (array, value) in arrays.iter_mut().zip([x.weight, x.first, x.second, x.third])
                {
                    if let Some(stored) = array.get_mut(index) {
                        *stored = value;
                    }
                }
            } else {
                non_finite += 1;
            }
            if let Some(average) = average.get_mut(index) {
                *average = next_average(*average, arrays[0][index], task.average_share);
            }
        }
        non_finite
    }
}

impl Updater<f64> for Exact {
    type Scratch = ();

    fn new(_: Level, group: &Group, options: &StepOptions, task: Task<f64>, _: bool) -> Self {
        Self { task, group: *group, zeroes_grads: options.zero_grads }
    }

    fn measure(_: Level, format: Format, _: f32, grads: &[u8], runs: &[Range<usize>]) -> Totals {
        exact_totals::<f64>(format, grads, runs)
    }

    fn update(
        &self,
        job: &mut Job,
        runs: &[Range<usize>],
        particulars: Particulars,
        _: &mut (),
    ) -> u64 {
        let non_finite = self.group.rule.for_kernel(Run(self, job, runs, particulars.column_rates));
        if self.zeroes_grads {
            job.zero_grads_in(runs);
        }
        non_finite
    }

    fn move_average(&self, job: &mut Job, runs: &[Range<usize>], _: u32, _: &mut ()) {
        let PerArray([weights, .., average, _]) = &mut job.view;
        let (weights, average) = (cast::<f64>(weights), cast_mut::<f64>(average));
        for index in runs.iter().cloned().flatten() {
            average[index] = next_average(average[index], weights[index], self.task.average_share);
        }
    }
}
