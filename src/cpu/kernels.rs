//! The rules that one copy of a loop serves.
//!
//! Nearly all of a loop's code loads, converts and stores, and is the same for every rule. So most
//! rules share their loops, which branch to the maths for each vector. The build then takes hardly
//! longer with each new rule.

use crate::math::guards::Guards;
use crate::math::number::Number;
use crate::rules::declaration::{Declaration, ForKernel, Kernel, Step, Values};
use crate::rules::table::Rule;

/// The arguments of [`Kernel::apply`].
pub(super) struct Apply<'a, N: Number> {
    pub step: &'a Step<N::Scalar>,
    pub guards: &'a mut Guards<N>,
    pub column: N,
    pub grad: N,
    pub old: Values<N>,
}

impl<N: Number> ForKernel for Apply<'_, N> {
    type Output = Values<N>;

    // Unoptimised, all rules in one function would overflow WebAssembly's stack.
    #[cfg_attr(optimized, inline(always))]
    fn call<K: Kernel>(self) -> Values<N> {
        K::apply(self.step, self.guards, self.column, self.grad, self.old)
    }
}

/// Either one [`Kernel`], or [`AnyKernel`].
pub(super) trait Kernels {
    const ONLY: Option<Declaration>;

    fn call<F: ForKernel>(rule: &Rule, code: F) -> F::Output;
}

impl<K: Kernel> Kernels for K {
    const ONLY: Option<Declaration> = Some(Declaration::of::<K>());

    #[inline(always)]
    fn call<F: ForKernel>(_: &Rule, code: F) -> F::Output {
        code.call::<K>()
    }
}

pub(super) struct AnyKernel;

impl Kernels for AnyKernel {
    const ONLY: Option<Declaration> = None;

    #[inline(always)]
    fn call<F: ForKernel>(rule: &Rule, code: F) -> F::Output {
        rule.for_kernel(code)
    }
}
