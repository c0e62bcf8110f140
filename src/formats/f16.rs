//! IEEE half precision. The CPU converts; stochastic rounding first moves a value onto the grid.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u16x16, u32x16};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::math::number::Number;

const MIN_NORMAL: f32 = f16::MIN_POSITIVE.to_f32_const();
const MAX: f32 = f16::MAX.to_f32_const();

#[inline(always)]
pub(super) fn widen<S: Simd>(stored: u16x16<S>) -> f32x16<S> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = stored.simd.level().as_avx2() {
        return x86::widen(avx2, stored.to_array()).simd_into(stored.simd);
    }
    let mut values = [0.0; _];
    bytemuck::cast_slice::<_, f16>(stored.as_slice()).convert_to_f32_slice(&mut values);
    f32x16::load_array(stored.simd, values)
}

#[inline(always)]
fn nearest<S: Simd>(values: f32x16<S>) -> u16x16<S> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = values.simd.level().as_avx2() {
        return x86::nearest(avx2, values.to_array()).simd_into(values.simd);
    }
    let mut stored = [0; _];
    bytemuck::cast_slice_mut::<_, f16>(&mut stored).convert_from_f32_slice(values.as_slice());
    u16x16::load_array(values.simd, stored)
}

#[inline(always)]
pub(super) fn narrow<S: Simd>(values: f32x16<S>, noise: Option<u32x16<S>>) -> u16x16<S> {
    let Some(noise) = noise else { return nearest(values.max(-MAX).min(MAX)) };
    let magnitude = values.abs().min(MAX);
    // Adding the smallest normal number lines a subnormal's bits up with a normal one's.
    let min_normal = f32x16::splat(values.simd, MIN_NORMAL);
    let offset = min_normal.only_if_less(magnitude, min_normal);
    let rounded = f32x16::from_bits(((magnitude + offset).to_bits() + (noise >> 3)) & !0x1fff);
    nearest(f32x16::from_bits((rounded - offset).to_bits() | (values.to_bits() & (1 << 31))))
}

/// The instructions that `half` uses too, here without a call and a test for each vector.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use bytemuck::cast;

    use crate::math::simd::LANES;

    fearless_simd::kernel!(
        #[inline(always)]
        pub fn widen(_avx2: Avx2, stored: [u16; LANES]) -> [f32; LANES] {
            let [low, high] = cast(stored);
            cast([_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)])
        }
    );

    fearless_simd::kernel!(
        #[inline(always)]
        pub fn nearest(_avx2: Avx2, values: [f32; LANES]) -> [u16; LANES] {
            let [low, high] = cast(values);
            let low = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(low);
            cast([low, _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(high)])
        }
    );
}
