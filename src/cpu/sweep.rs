//! The inner loop: load, widen, apply the rule, round once, store. Twin: `shaders/update.wgsl`.
//!
//! It is plain scalar code without branches, which the compiler vectorises for each instruction
//! set. No set fuses multiplies with adds, so all give the same bits.

use super::prefetch::{BURST, fetch_burst};
use crate::formats::int8::{Encoder, QUADS, decode_moments};
use crate::formats::noise::Noise;
use crate::formats::{Half, bf16::Bf16};
use crate::rules::math::{HUGE, within};
use crate::rules::{ForKernel, Kernel, Step};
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
    pub grad_scale: T,
    /// Whether what follows each array in memory is likely to be needed next. After a small
    /// tensor, that is its neighbour.
    pub dense: bool,
}

/// An element type that the loop reads and writes directly, `N` at a time: `T` itself, or bf16
/// as `u16`.
pub(super) trait Stored<T, const N: usize>: bytemuck::Pod {
    fn load(stored: [Self; N], lane: usize) -> T;
    /// Takes values within `HUGE`.
    fn store(values: [T; N], noise: [u32; N]) -> [Self; N];
}

impl<T: Float, const N: usize> Stored<T, N> for T {
    #[inline(always)]
    fn load(stored: [T; N], lane: usize) -> T {
        stored[lane]
    }

    #[inline(always)]
    fn store(values: [T; N], _: [u32; N]) -> [T; N] {
        values
    }
}

/// Treating a pair as one word needs only shifts and masks, where widening and packing single
/// elements needs shuffles. That nearly halves the time of a step.
impl<T: Float, const N: usize> Stored<T, N> for u16 {
    #[inline(always)]
    fn load(stored: [u16; N], lane: usize) -> T {
        let word: u32 = bytemuck::cast(stored.as_chunks::<2>().0[lane / 2]);
        Bf16::widen((word >> (16 * (lane % 2))) as u16).into()
    }

    #[inline(always)]
    fn store(values: [T; N], noise: [u32; N]) -> [u16; N] {
        let round = |lane: usize| u32::from(Bf16::round(values[lane].to_f32(), Some(noise[lane])));
        let mut stored = [0; N];
        for pair in 0..N / 2 {
            stored.as_chunks_mut::<2>().0[pair] =
                bytemuck::cast(round(2 * pair) | (round(2 * pair + 1) << 16));
        }
        stored
    }
}

/// Weights, gradients, first, second and third state, and column rates. What the loop does not
/// use may be empty. The gradients must be finite and need no clipping by value.
///
/// Gradients come as a pair: these, and as many upcoming ones, whose largest magnitude is
/// returned. Looking at those in a pass of its own would leave the memory bus idle in this one.
pub(super) type Sweep<T, P, S> =
    fn(&Constants<T>, Noise, &mut [P], [&[P]; 2], &mut [S], &mut [S], &mut [T], &[T]) -> T;

/// The same for bf16 weights and gradients with whole blocks of 8-bit state. It takes the old
/// codes, and leaves the new state in the encoder.
type BlockSweep<T> = fn(&Constants<T>, Noise, &mut [u16], &[u16], &[u8], &[u8], &mut Encoder);

/// One rule's loop for the formats that it handles directly. Others are widened a tile at a time.
#[derive(Clone, Copy)]
pub(super) struct Sweeps<T> {
    pub wide: Sweep<T, T, T>,
    pub by_column: Sweep<T, T, T>,
    /// This and the next take an even number of elements.
    pub bf16_params: Sweep<T, u16, T>,
    pub all_bf16: Sweep<T, u16, u16>,
    pub compact: BlockSweep<T>,
}

impl<T: Float> Sweeps<T> {
    pub fn of(rule: &Rule) -> Self {
        rule.for_kernel(Pick::<T>(rule.spec().keeps, Default::default()))
    }

    fn new<K: Kernel, const FIRST: bool, const THIRD: bool>() -> Self {
        let mut sweeps = Self {
            wide: sweep::<T, K, T, T, 1, FIRST, THIRD, false>,
            by_column: sweep::<T, K, T, T, 1, FIRST, THIRD, true>,
            bf16_params: |_, _, _, _, _, _, _, _| unreachable!("the reference is never narrow"),
            all_bf16: |_, _, _, _, _, _, _, _| unreachable!("the reference is never narrow"),
            compact: |_, _, _, _, _, _, _| unreachable!("8-bit state is refused for these options"),
        };
        if const { size_of::<T>() == 4 && FIRST && !THIRD } {
            sweeps.compact = sweep_blocks::<T, K>;
        }
        if const { size_of::<T>() == 4 } {
            sweeps.bf16_params = sweep::<T, K, u16, T, 2, FIRST, THIRD, false>;
            sweeps.all_bf16 = sweep::<T, K, u16, u16, 2, FIRST, THIRD, false>;
        }
        sweeps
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

vectorised! {
    // Slices as separate arguments tell the compiler that they do not overlap.
    #[allow(clippy::too_many_arguments)]
    fn sweep<T: Float, K: Kernel, P: Stored<T, N>, S: Stored<T, N>, const N: usize, const FIRST: bool, const THIRD: bool, const COLUMNS: bool>(
        constants: &Constants<T>,
        noise: Noise,
        weights: &mut [P],
        grads: [&[P]; 2],
        first: &mut [S],
        second: &mut [S],
        third: &mut [T],
        column_rates: &[T],
    ) -> T {
        let Constants { step, lr, grad_scale, dense } = *constants;
        let step = Step { has_first: FIRST, has_third: THIRD, ..step };
        let has_second = const { K::STATE[1].is_some() };
        let weights = weights.as_chunks_mut::<N>().0;
        let len = weights.len();
        let grads_now = &grads[0].as_chunks::<N>().0[..len];
        let upcoming = &grads[1].as_chunks::<N>().0[..len];
        let first = &mut first.as_chunks_mut::<N>().0[..if FIRST { len } else { 0 }];
        let second = &mut second.as_chunks_mut::<N>().0[..if has_second { len } else { 0 }];
        let third = &mut third.as_chunks_mut::<N>().0[..if THIRD { len } else { 0 }];
        let column_rates = &column_rates.as_chunks::<N>().0[..if COLUMNS { len } else { 0 }];
        let (mut noise, zero) = (noise, T::of(0.0));
        let mut peak = zero.magnitude_bits();
        // Narrow formats are limited by arithmetic, so fetching would only add to it.
        let fetches = N == 1 && dense && len >= 4 * BURST;
        let mut start = 0;
        while start < len {
            // In this form the compiler sees that no index is out of bounds.
            let end = len.min(start + if fetches { BURST } else { len });
            if fetches {
                fetch_burst(weights, start);
                fetch_burst(grads_now, start + len);
                if FIRST {
                    fetch_burst(first, start);
                }
                if has_second {
                    fetch_burst(second, start);
                }
                if THIRD {
                    fetch_burst(third, start);
                }
            }
            for i in start..end {
                let (mut new, mut draws) = ([[zero; N]; 4], [[0; N]; 3]);
                for lane in 0..N {
                    peak = peak.max(P::load(upcoming[i], lane).magnitude_bits());
                    let old = Values {
                        weight: P::load(weights[i], lane),
                        first: if FIRST { S::load(first[i], lane) } else { zero },
                        second: if has_second { S::load(second[i], lane) } else { zero },
                        third: if THIRD { third[i][lane] } else { zero },
                    };
                    let lr = if COLUMNS { lr * column_rates[i][lane] } else { lr };
                    let x = K::apply(&step, lr, P::load(grads_now[i], lane) * grad_scale, old);
                    (new[0][lane], new[1][lane]) = (within(x.weight, HUGE), x.first);
                    (new[2][lane], new[3][lane]) = (x.second, x.third);
                    let draw = noise.draw();
                    (draws[0][lane], draws[1][lane], draws[2][lane]) = (draw.weight(), draw.first(), draw.second());
                }
                weights[i] = P::store(new[0], draws[0]);
                if FIRST {
                    first[i] = S::store(new[1], draws[1]);
                }
                if has_second {
                    second[i] = S::store(new[2], draws[2]);
                }
                if THIRD {
                    third[i] = new[3];
                }
            }
            start = end;
        }
        bytemuck::cast(peak)
    }

    fn sweep_blocks<T: Float, K: Kernel>(
        constants: &Constants<T>,
        noise: Noise,
        weights: &mut [u16],
        grads: &[u16],
        first: &[u8],
        second: &[u8],
        encoder: &mut Encoder,
    ) {
        let Constants { step, lr, grad_scale, .. } = *constants;
        let step = Step { has_first: true, has_third: false, ..step };
        let has_second = const { K::STATE[1].is_some() };
        let weights = weights.as_chunks_mut::<4>().0;
        let len = weights.len().min(QUADS);
        let (grads, first) = (&grads.as_chunks::<4>().0[..len], &first.as_chunks::<4>().0[..len]);
        let second = &second.as_chunks::<4>().0[..if has_second { len } else { 0 }];
        let (mut noise, zero) = (noise, T::of(0.0));
        for i in 0..len {
            let (mut new_weights, mut draws, mut moments) = ([zero; 4], [0; 4], [[0.0; 4]; 2]);
            for lane in 0..4 {
                let code = |quad: [u8; 4]| (u32::from_le_bytes(quad) >> (8 * lane)) as u8;
                let second_code = if has_second { Some(code(second[i])) } else { None };
                let (first, second) = decode_moments(code(first[i]), second_code, encoder.scales[i]);
                let weight = Stored::load(weights[i], lane);
                let old = Values { weight, first: first.into(), second: second.into(), third: zero };
                let grad: T = Stored::load(grads[i], lane);
                let x = K::apply(&step, lr, grad * grad_scale, old);
                (new_weights[lane], draws[lane]) = (within(x.weight, HUGE), noise.draw().weight());
                (moments[0][lane], moments[1][lane]) = (x.first.to_f32(), x.second.to_f32());
            }
            weights[i] = Stored::store(new_weights, draws);
            encoder.put(i, moments[0], has_second.then_some(moments[1]));
        }
    }
}
