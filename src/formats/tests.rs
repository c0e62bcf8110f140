//! The codecs agree with the `half` crate, and round without bias.

use super::{Half, bf16::Bf16, f16::F16, int8};

/// Every finite value but the largest, the tie after it, and the neighbours of both in f32.
pub(crate) fn around_every_value<H: Half>() -> impl Iterator<Item = f32> {
    let pairs = (0..u16::MAX).map(|bits| [bits, bits + 1].map(H::widen));
    pairs.filter(|pair| pair.iter().all(|value| value.is_finite())).flat_map(|[value, next]| {
        let tie = value + (next - value) / 2.0;
        [value, value.next_up(), tie.next_down(), tie, tie.next_up(), next.next_down()]
    })
}

fn check_against<H: Half>(widen: fn(u16) -> f32, narrow: fn(f32) -> u16, max: f32) {
    for bits in 0..=u16::MAX {
        let (got, expected) = (H::widen(bits), widen(bits));
        assert!(
            got.to_bits() == expected.to_bits() || got.is_nan() && expected.is_nan(),
            "{bits:x}"
        );
    }
    for value in around_every_value::<H>() {
        assert_eq!(H::narrow(value, None), narrow(value), "{value:e}");
    }
    for noise in [None, Some(0), Some(0xffff)] {
        for value in [max, max.next_up(), f32::MAX, f32::INFINITY] {
            assert_eq!([value, -value].map(|value| H::widen(H::narrow(value, noise))), [max, -max]);
        }
    }
}

#[test]
fn bf16_is_that_of_half_but_saturates() {
    use half::bf16;
    let (widen, narrow) = (|bits| bf16::from_bits(bits).to_f32(), |x| bf16::from_f32(x).to_bits());
    check_against::<Bf16>(widen, narrow, bf16::MAX.into());
}

#[test]
fn f16_is_that_of_half_but_saturates() {
    use half::f16;
    let (widen, narrow) = (|bits| f16::from_bits(bits).to_f32(), |x| f16::from_f32(x).to_bits());
    check_against::<F16>(widen, narrow, f16::MAX.into());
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
        assert_unbiased(value, 0.0, |noise| Bf16::widen(Bf16::narrow(value, Some(noise))));
        // Subnormals are exact to 13 bits below their last place.
        assert_unbiased(value, 2_f32.powi(-38), |noise| {
            F16::widen(F16::narrow(value, Some(noise)))
        });

        let scales = int8::scales(1.0, 1.0, true);
        assert_unbiased(value, 1e-7 + size * 1e-5, |noise| {
            int8::decode_signed(int8::encode_signed(value, 247.0, noise) as u8, scales)
        });
        let root = size.sqrt();
        assert_unbiased(root, root * 1e-6, |noise| {
            int8::decode_root(int8::encode_root(root, scales, noise) as u8, scales)
        });
    }
}
