//! The codecs agree with the `half` crate, and round without bias.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16, u8x16, u16x16, u32x16};

use super::format::Format;
use super::format::Format::{Bf16, F16};
use super::int8;
use super::int8::SignedCode;
use crate::math::noise::{Noise, noise_key};
use crate::math::simd::tests::levels;
use crate::math::simd::{LANES, Order};

// The codecs, for one value. The tests of `simd` show that other lanes and orders agree.

pub(crate) fn widen(level: Level, format: Format, stored: u16) -> f32 {
    dispatch!(level, simd => format.widen(Order::Plain, u16x16::splat(simd, stored))[0])
}

pub(crate) fn narrow(level: Level, format: Format, value: f32, noise: Option<u32>) -> u16 {
    dispatch!(level, simd => {
        let noise = noise.map(|noise| u32x16::splat(simd, noise));
        format.narrow(Order::Plain, f32x16::splat(simd, value), noise, true)[0]
    })
}

pub(crate) fn encode_signed(code: SignedCode, value: f32, gain: f32, noise: u32) -> u8 {
    dispatch!(Level::new(), simd => {
        let (value, noise) = (f32x16::splat(simd, value), u32x16::splat(simd, noise));
        int8::encode_signed(Order::Plain, code, value, gain, noise)[0]
    })
}

pub(crate) fn decode_signed(code: SignedCode, byte: u8, scales: u32) -> f32 {
    let unit = code.unit(scales);
    dispatch!(Level::new(), simd => {
        int8::decode_moments(Order::Plain, code, u8x16::splat(simd, byte), None, unit).0[0]
    })
}

pub(crate) fn encode_root(root: f32, scales: u32, noise: u32) -> u8 {
    dispatch!(Level::new(), simd => {
        let (root, noise) = (f32x16::splat(simd, root), u32x16::splat(simd, noise));
        int8::encode_root(int8::root_level(Order::Plain, root, noise), int8::bottom(scales))[0]
    })
}

pub(crate) fn decode_root(code: u8, scales: u32) -> f32 {
    let (level, bottom) = (Level::new(), int8::bottom(scales));
    let root = dispatch!(level, simd => int8::decode_root(u8x16::splat(simd, code), bottom)[0]);
    widen(level, Bf16, root)
}

/// Every finite value but the largest, the tie after it, and the neighbours of both in f32.
pub(crate) fn around_every_value(format: Format) -> impl Iterator<Item = f32> {
    let value = move |bits| widen(Level::new(), format, bits);
    let pairs = (0..u16::MAX).map(move |bits| [bits, bits + 1].map(value));
    pairs.filter(|pair| pair.iter().all(|value| value.is_finite())).flat_map(|[value, next]| {
        let tie = value + (next - value) / 2.0;
        [value, value.next_up(), tie.next_down(), tie, tie.next_up(), next.next_down()]
    })
}

fn check_against(format: Format, wide: fn(u16) -> f32, nearest: fn(f32) -> u16) {
    for level in levels() {
        for bits in 0..=u16::MAX {
            let (got, expected) = (widen(level, format, bits), wide(bits));
            let same = got.to_bits() == expected.to_bits() || got.is_nan() && expected.is_nan();
            assert!(same, "{bits:x}");
        }
        for value in around_every_value(format) {
            assert_eq!(narrow(level, format, value, None), nearest(value), "{value:e}");
        }
        let max = format.max();
        for noise in [None, Some(0), Some(0xffff)] {
            let round = |value| wide(narrow(level, format, value, noise));
            for value in [max, max.next_up(), f32::MAX, f32::INFINITY] {
                assert_eq!([value, -value].map(round), [max, -max]);
            }
        }
    }
}

#[test]
fn bf16_is_that_of_half_but_saturates() {
    use half::bf16;
    let (wide, nearest) = (|bits| bf16::from_bits(bits).to_f32(), |x| bf16::from_f32(x).to_bits());
    check_against(Bf16, wide, nearest);
}

#[test]
fn f16_is_that_of_half_but_saturates() {
    use half::f16;
    // The constant forms use no instruction that the codec might share a fault with.
    let wide = |bits| f16::from_bits(bits).to_f32_const();
    check_against(F16, wide, |x| f16::from_f32_const(x).to_bits());
}

/// Asserts that the mean of `round` over all noise is within `error` of `value`.
#[track_caller]
fn assert_unbiased(value: f32, error: f32, round: impl Fn(u32) -> f32) {
    let mean = (0..1 << 16).map(|noise| f64::from(round(noise))).sum::<f64>() / 65536.0;
    assert!((mean - f64::from(value)).abs() <= error.into(), "{value:e} averages {mean:e}");
}

#[test]
fn the_mean_over_all_noise_is_the_value() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..40 {
        let size = 2_f32.powf(random.f32() * -28.0);
        let value = if random.bool() { size } else { -size };
        let level = Level::new();
        let round = |format, noise| widen(level, format, narrow(level, format, value, Some(noise)));
        assert_unbiased(value, 0.0, |noise| round(Bf16, noise));
        // Subnormals are exact to 13 bits below their last place.
        assert_unbiased(value, 2_f32.powi(-38), |noise| round(F16, noise));

        let scales = int8::scales(1.0, 1.0, true);
        for code in [SignedCode::Fine, SignedCode::Wide] {
            assert_unbiased(value, 1e-7 + size * 1e-5, |noise| {
                decode_signed(code, encode_signed(code, value, code.gain(scales), noise), scales)
            });
        }
        let root = size.sqrt();
        assert_unbiased(root, root * 1e-6, |noise| {
            decode_root(encode_root(root, scales, noise), scales)
        });
    }
}

#[test]
fn the_draws_of_two_elements_are_unrelated() {
    const STEPS: u32 = 20_000;
    // Element 0, and others at the distances that a matrix's columns have.
    let elements = [
        0,
        1,
        2,
        3,
        32,
        768,
        1024,
        3072,
        4096,
        1 << 13,
        1 << 14,
        1 << 15,
        1 << 16,
        3 << 16,
        1 << 20,
        1 << 24,
    ];
    let mut correlations = [[0.0; LANES]; 2];
    dispatch!(Level::new(), simd => for count in 0..STEPS {
        let draw = Noise::new(noise_key(0, 0, count), u32x16::load_array(simd, elements)).draw();
        for (sums, draws) in correlations.iter_mut().zip([draw.upper(), draw.lower()]) {
            let centred = draws.map(|draw| f64::from(draw) / 65535.0 - 0.5);
            for (sum, other) in sums.iter_mut().zip(centred) {
                *sum += centred[0] * other * 12.0 / f64::from(STEPS);
            }
        }
    });
    let deviation = f64::from(STEPS).sqrt().recip();
    for [own, others @ ..] in correlations {
        assert!((own - 1.0).abs() < 4.0 * deviation, "{own}");
        assert!(others.iter().all(|other| other.abs() < 4.0 * deviation), "{others:?}");
    }
}
