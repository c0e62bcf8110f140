//! Turns the float types of safetensors into f32.

use std::borrow::Cow;

use safetensors::Dtype;

use crate::formats::format::Format;

pub(super) fn is_float(dtype: Dtype) -> bool {
    // This goes by the name, such as `F8_E4M3`, because the format keeps gaining narrow floats.
    dtype == Dtype::BF16 || dtype.to_string().starts_with('F')
}

/// A type whose elements each give one f32.
#[derive(Clone, Copy)]
pub(super) enum Decoder {
    Own(Format),
    F64,
    Byte(fn(u8) -> f32),
}

impl Decoder {
    /// `None` for what is not a float, and for floats of less than a byte, which are packed in
    /// blocks with scales.
    pub fn new(dtype: Dtype) -> Option<Self> {
        // `FNUZ` types have no infinity, and their only NaN takes the place of -0.
        Some(match dtype {
            Dtype::F64 => Self::F64,
            Dtype::F32 => Self::Own(Format::F32),
            Dtype::BF16 => Self::Own(Format::Bf16),
            Dtype::F16 => Self::Own(Format::F16),
            Dtype::F8_E5M2 => Self::Byte(|code| half::f16::from_le_bytes([0, code]).into()),
            Dtype::F8_E4M3 => Self::Byte(|code| small_float(code, 3, 7, code & 0x7f == 0x7f)),
            Dtype::F8_E4M3FNUZ => Self::Byte(|code| small_float(code, 3, 8, code == 0x80)),
            Dtype::F8_E5M2FNUZ => Self::Byte(|code| small_float(code, 2, 16, code == 0x80)),
            Dtype::F8_E8M0 => Self::Byte(|code| match code {
                0xff => f32::NAN,
                _ => 2_f64.powi(i32::from(code) - 127) as f32,
            }),
            _ => return None,
        })
    }

    pub fn decode(self, bytes: &[u8]) -> Cow<'_, [f32]> {
        match self {
            Self::Own(format) => format.decoded(bytes),
            Self::F64 => {
                bytes.as_chunks().0.iter().map(|&x| f64::from_le_bytes(x) as f32).collect()
            }
            Self::Byte(value) => {
                let table: [f32; 256] = std::array::from_fn(|code| value(code as u8));
                bytes.iter().map(|&code| table[usize::from(code)]).collect()
            }
        }
    }
}

/// A float of one sign bit, an exponent with this `bias`, and `fraction_bits`.
fn small_float(code: u8, fraction_bits: i32, bias: i32, is_nan: bool) -> f32 {
    let exponent = i32::from((code & 0x7f) >> fraction_bits);
    // A subnormal number has the exponent of the smallest normal one, without the leading 1.
    let significand = code & ((1 << fraction_bits) - 1) | u8::from(exponent > 0) << fraction_bits;
    let magnitude = f32::from(significand) * 2_f32.powi(exponent.max(1) - bias - fraction_bits);
    match (is_nan, code & 0x80) {
        (true, _) => f32::NAN,
        (false, 0) => magnitude,
        (false, _) => -magnitude,
    }
}
