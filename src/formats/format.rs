//! The formats that users choose from, and the way from each to its codec.

use std::fmt;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16, u16x16, u32x16};
use serde::{Deserialize, Serialize};

use super::{bf16, f16};
use crate::math::number::HUGE;
use crate::math::simd::{LANES, Order, read_padded, write_cut};

/// The format of weights or gradients.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// IEEE single precision.
    #[default]
    F32,
    /// bfloat16: the range of f32, with 8 significant bits.
    Bf16,
    /// IEEE half precision: 11 significant bits, up to 65504.
    F16,
}

/// The format of optimizer state, ordered from wide to narrow.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum StateFormat {
    /// IEEE single precision.
    #[default]
    F32,
    /// bfloat16, rounded stochastically.
    Bf16,
    /// One byte a value, in blocks of 32, rounded stochastically.
    Int8,
}

impl Format {
    /// Bytes per element.
    #[inline]
    pub fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// For a 16-bit format.
    #[inline(always)]
    pub(crate) fn widen<S: Simd>(self, order: Order, stored: u16x16<S>) -> f32x16<S> {
        if self == Self::F16 { f16::widen(stored) } else { bf16::widen(order, stored) }
    }

    /// For a 16-bit format. It stops at the largest finite value, which bf16 needs only for values
    /// past `HUGE`, and does only if it `saturates`. `noise` holds uniform 16-bit draws; `None` rounds to nearest.
    #[inline(always)]
    pub(crate) fn narrow<S: Simd>(
        self,
        order: Order,
        values: f32x16<S>,
        noise: Option<u32x16<S>>,
        saturates: bool,
    ) -> u16x16<S> {
        if self == Self::F16 {
            f16::narrow(values, noise)
        } else {
            bf16::narrow(order, values, noise, saturates)
        }
    }

    /// Rounds to nearest. Values out of range become infinite, as in a backward pass.
    pub(crate) fn encode(self, values: &[f32]) -> std::borrow::Cow<'_, [u8]> {
        fn narrow(values: &[f32], round: impl Fn(f32) -> [u8; 2]) -> Vec<u8> {
            values.iter().map(|&value| round(value)).collect::<Vec<_>>().into_flattened()
        }
        match self {
            Self::F32 => bytemuck::cast_slice(values).into(),
            Self::Bf16 => narrow(values, |value| half::bf16::from_f32(value).to_le_bytes()).into(),
            Self::F16 => narrow(values, |value| half::f16::from_f32(value).to_le_bytes()).into(),
        }
    }

    pub(crate) fn decode(self, bytes: &[u8], values: &mut [f32]) {
        let target = bytemuck::cast_slice_mut::<_, u8>(values);
        if self == Self::F32 {
            return target.copy_from_slice(bytes);
        }
        let vectors = target.chunks_mut(4 * LANES).zip(bytes.chunks(2 * LANES));
        dispatch!(Level::new(), simd => for (target, stored) in vectors {
            let stored = u16x16::load_array(simd, read_padded(stored));
            write_cut(self.widen(Order::Plain, stored).to_array(), target);
        });
    }

    /// Copies nothing if the bytes are aligned f32s already.
    pub(crate) fn decoded(self, bytes: &[u8]) -> std::borrow::Cow<'_, [f32]> {
        if let (Self::F32, Ok(values)) = (self, bytemuck::try_cast_slice(bytes)) {
            return values.into();
        }
        let mut values = vec![0.0; bytes.len() / self.size()];
        self.decode(bytes, &mut values);
        values.into()
    }

    /// The largest finite value.
    #[inline(always)]
    pub(crate) fn max(self) -> f32 {
        match self {
            Self::F32 => f32::MAX,
            Self::Bf16 => half::bf16::MAX.to_f32_const(),
            Self::F16 => half::f16::MAX.to_f32_const(),
        }
    }

    /// Where weights of this format saturate.
    #[inline(always)]
    pub(crate) fn max_weight(self) -> f32 {
        self.max().min(HUGE as f32)
    }
}

impl StateFormat {
    /// The same format, unless it works in blocks.
    #[inline(always)]
    pub(crate) fn elementwise(self) -> Option<Format> {
        match self {
            Self::F32 => Some(Format::F32),
            Self::Bf16 => Some(Format::Bf16),
            Self::Int8 => None,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}

impl fmt::Display for StateFormat {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}
