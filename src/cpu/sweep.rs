//! The inner loop: load, widen, apply the rule, round once, store. Twin: `shaders/update.wgsl`.
//!
//! It is plain scalar code without branches, which the compiler vectorises for each instruction
//! set. No set fuses multiplies with adds, so all give the same bits.

use crate::formats::noise::Noise;
use crate::formats::{Half, bf16::Bf16};
use crate::rules::math::{HUGE, is_finite, max, min, within};
use crate::rules::{ForKernel, Kernel, OPTION_COUNT, Step};
use crate::{Float, Rule, Values};

/// Compiles a function for several instruction sets, and picks one at run time.
macro_rules! vectorised {
    ($($function:item)*) => {$(
        #[multiversion::multiversion(targets(
            "x86_64+avx2+avx512f+avx512bw+avx512dq+avx512vl",
            "x86_64+avx2",
        ))]
        $function
    )*};
}
pub(super) use vectorised;

/// What the loop needs to know of the tensor's step.
#[derive(Clone, Copy)]
pub(super) struct Constants<T> {
    pub step: Step<T>,
    pub lr: T,
    pub grad_prescale: T,
    pub grad_scale: T,
    pub grad_limit: T,
}

impl<T: Float> Constants<T> {
    /// Stands in until the step is decided.
    pub fn idle() -> Self {
        let zero = T::of(0.0);
        let step = Step {
            count: 0,
            correction: [zero; 2],
            options: [zero; OPTION_COUNT],
            has_first: false,
            has_third: false,
        };
        Self { step, lr: zero, grad_prescale: zero, grad_scale: zero, grad_limit: zero }
    }
}

/// An element type that the loop reads and writes directly: `T` itself, or bf16 as `u16`.
pub(super) trait Stored<T>: Copy {
    fn load(self) -> T;
    fn store(value: T, noise: u32) -> Self;
}

impl<T: Float> Stored<T> for T {
    #[inline(always)]
    fn load(self) -> T {
        self
    }

    #[inline(always)]
    fn store(value: T, _: u32) -> T {
        value
    }
}

impl<T: Float> Stored<T> for u16 {
    #[inline(always)]
    fn load(self) -> T {
        Bf16::widen(self).into()
    }

    #[inline(always)]
    fn store(value: T, noise: u32) -> u16 {
        Bf16::narrow(value.to_f32(), Some(noise))
    }
}

/// Weights, gradients, first, second and third state, and column rates. State that the rule
/// lacks may be empty. Returns how many gradients were not finite.
type Sweep<T, P, S> =
    fn(&Constants<T>, Noise, &mut [P], &[P], &mut [S], &mut [S], &mut [T], &[T]) -> u32;

/// One rule's loop for the formats that it handles directly. Others are widened a tile at a time.
#[derive(Clone, Copy)]
pub(super) struct Sweeps<T> {
    pub wide: Sweep<T, T, T>,
    pub bf16_params: Sweep<T, u16, T>,
    pub all_bf16: Sweep<T, u16, u16>,
}

impl<T: Float> Sweeps<T> {
    pub fn of(rule: &Rule) -> Self {
        rule.for_kernel(Pick::<T>(rule.spec().keeps, Default::default()))
    }

    fn new<K: Kernel, const FIRST: bool, const THIRD: bool>() -> Self {
        let wide = sweep::<T, K, T, T, FIRST, THIRD>;
        if const { size_of::<T>() == 4 } {
            return Self {
                wide,
                bf16_params: sweep::<T, K, u16, T, FIRST, THIRD>,
                all_bf16: sweep::<T, K, u16, u16, FIRST, THIRD>,
            };
        }
        Self {
            wide,
            bf16_params: |_, _, _, _, _, _, _, _| {
                unreachable!("the reference has no narrow weights")
            },
            all_bf16: |_, _, _, _, _, _, _, _| unreachable!("the reference has no narrow weights"),
        }
    }
}

struct Pick<T>([bool; 3], std::marker::PhantomData<T>);

impl<T: Float> ForKernel for Pick<T> {
    type Output = Sweeps<T>;

    // The constant conditions keep loops for state that a rule never has from being compiled.
    fn call<K: Kernel>(self) -> Sweeps<T> {
        let [first, _, third] = self.0;
        if const { K::STATE[2].is_some() } && third {
            if first { Sweeps::new::<K, true, true>() } else { Sweeps::new::<K, false, true>() }
        } else if const { K::STATE[0].is_some() } && first {
            Sweeps::new::<K, true, false>()
        } else {
            Sweeps::new::<K, false, false>()
        }
    }
}

/// State that decays towards zero would linger as a subnormal, which many CPUs handle slowly.
#[inline(always)]
fn flush<T: Float>(x: T) -> T {
    if x.abs() < f32::MIN_POSITIVE.into() { T::of(0.0) } else { x }
}

vectorised! {
    // Slices as separate arguments tell the compiler that they do not overlap.
    #[allow(clippy::too_many_arguments)]
    fn sweep<T: Float, K: Kernel, P: Stored<T>, S: Stored<T>, const FIRST: bool, const THIRD: bool>(
        constants: &Constants<T>,
        noise: Noise,
        weights: &mut [P],
        grads: &[P],
        first: &mut [S],
        second: &mut [S],
        third: &mut [T],
        column_rates: &[T],
    ) -> u32 {
        let Constants { step, lr, grad_prescale, grad_scale, grad_limit } = *constants;
        let step = Step { has_first: FIRST, has_third: THIRD, ..step };
        let has_second = const { K::STATE[1].is_some() };
        let len = weights.len();
        let (grads, column_rates) = (&grads[..len], &column_rates[..len]);
        let first = &mut first[..if FIRST { len } else { 0 }];
        let second = &mut second[..if has_second { len } else { 0 }];
        let third = &mut third[..if THIRD { len } else { 0 }];
        let (mut noise, mut non_finite, zero) = (noise, 0_u32, T::of(0.0));
        for i in 0..len {
            let old = Values {
                weight: weights[i].load(),
                first: if FIRST { first[i].load() } else { zero },
                second: if has_second { second[i].load() } else { zero },
                third: if THIRD { third[i] } else { zero },
            };
            let raw_grad = grads[i].load();
            let moves = is_finite(raw_grad);
            non_finite = non_finite.wrapping_add(u32::from(!moves));
            let grad = min(max(raw_grad * grad_prescale * grad_scale, -grad_limit), grad_limit);
            let x = K::apply(&step, lr * column_rates[i], grad, old);
            let pick = |new, old| if moves { new } else { old };

            let noise = noise.draw();
            weights[i] = P::store(pick(within(x.weight, HUGE), old.weight), noise.weight());
            if FIRST {
                first[i] = S::store(pick(flush(x.first), old.first), noise.first());
            }
            if has_second {
                second[i] = S::store(pick(flush(x.second), old.second), noise.second());
            }
            if THIRD {
                third[i] = pick(flush(x.third), old.third);
            }
        }
        non_finite
    }
}
