//! What an element's step consists of, in the fast path and the reference alike.

use std::ops::Range;

use fearless_simd::Level;

use super::job::Job;
use crate::formats::format::Format;
use crate::math::guards::Guards;
use crate::math::number::{Float, HUGE, Number};
use crate::model::description::Group;
use crate::model::options::StepOptions;
use crate::rules::declaration::{Kernel, Step, Values};
use crate::step::status::Decision;
use crate::step::totals::Totals;

/// State that decays towards zero would linger as a subnormal, which many CPUs handle slowly.
/// Flushing it once in this many steps keeps that work out of most of them.
const FLUSH_INTERVAL: u32 = 64;

/// The numbers of a tensor's step.
#[derive(Clone, Copy)]
pub(super) struct Task<T> {
    pub step: Step<T>,
    pub lr: T,
    grad_prescale: T,
    grad_scale: T,
    grad_limit: T,
    /// Whether gradients need more than `grad_scale`.
    pub clips: bool,
    pub flushes: bool,
    pub average_share: T,
    max_weight: T,
}

impl<T: Float> Task<T> {
    pub fn new(
        group: &Group,
        max_weight: f32,
        count: u32,
        options: &StepOptions,
        decision: &Decision,
    ) -> Self {
        let spec = group.rule.spec();
        let sign = if spec.maximize { -1.0 } else { 1.0 };
        Self {
            step: spec.step(count),
            lr: T::of(spec.lr * decision.lr_factor),
            grad_prescale: T::of(decision.grad_prescale),
            grad_scale: T::of(sign * decision.grad_scale),
            grad_limit: T::of(options.grad_limit()),
            clips: options.max_grad_value.is_some() || decision.grad_prescale != 1.0,
            flushes: count.is_multiple_of(FLUSH_INTERVAL),
            average_share: T::of(options.average_share()),
            max_weight: T::of(HUGE.min(max_weight.into())),
        }
    }

    #[cfg_attr(optimized, inline(always))]
    pub fn apply<K: Kernel, N: Number<Scalar = T>>(
        &self,
        lr: N,
        grad: N,
        mut x: Values<N>,
    ) -> Values<N> {
        let guards = self.step.guards;
        let grad = if self.clips {
            let scaled = grad.times(self.grad_prescale).times(self.grad_scale);
            Guards::On.within(scaled, self.grad_limit.into())
        } else {
            guards.within(grad.times(self.grad_scale), HUGE)
        };
        if self.flushes {
            (x.first, x.second, x.third) = (flush(x.first), flush(x.second), flush(x.third));
        }
        x = K::apply(&self.step, lr, grad, x);
        x.weight = guards.within(x.weight, self.max_weight.into());
        x
    }
}

#[cfg_attr(optimized, inline(always))]
fn flush<N: Number>(x: N) -> N {
    x.only_if_less(x.constant(f32::MIN_POSITIVE.into()), x.magnitude())
}

/// What differs between tensors that share a [`Task`].
#[derive(Clone, Copy)]
pub(super) struct Particulars<'a> {
    pub noise_key: u32,
    pub average_key: u32,
    /// With a vector's worth of the first ones again, so that any vector's are one slice.
    pub column_rates: &'a [f32],
}

/// Takes runs of elements through a task.
pub(super) trait Updater<T> {
    /// Room that one thread's updaters can share.
    type Scratch: Default;

    fn new(
        level: Level,
        group: &Group,
        options: &StepOptions,
        task: Task<T>,
        column_rates: bool,
    ) -> Self;

    fn measure(
        level: Level,
        format: Format,
        loss_scale: f32,
        grads: &[u8],
        runs: &[Range<usize>],
    ) -> Totals;

    /// Also zeroes the gradients, if the options say so. Returns how many were not finite.
    fn update(
        &self,
        job: &mut Job,
        runs: &[Range<usize>],
        particulars: Particulars,
        scratch: &mut Self::Scratch,
    ) -> u64;

    /// Moves the average of elements that the rule does not update.
    fn move_average(
        &self,
        job: &mut Job,
        runs: &[Range<usize>],
        key: u32,
        scratch: &mut Self::Scratch,
    );
}
