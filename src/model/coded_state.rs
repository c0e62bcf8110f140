//! Takes a run of elements' state between f32 and the bytes that are stored.

use std::borrow::Cow;

use super::layout::{Array, Coding, Layout, PerArray};
use crate::formats::blocks;
use crate::formats::blocks::Moments;
use crate::formats::int8::{BLOCK, SignedCode};
use crate::rules::declaration::MAX_ARRAYS;

/// Each of a rule's arrays at its place in the declaration. Those that it does not keep are empty.
pub(crate) type StateValues<'a> = [Cow<'a, [f32]>; MAX_ARRAYS];

/// The state of `len` elements.
pub(crate) fn decode_state<'a>(
    layout: &Layout,
    code: SignedCode,
    bytes: &PerArray<&'a [u8]>,
    len: usize,
) -> StateValues<'a> {
    let mut values = Array::STATE.map(|array| match layout[array].and_then(Coding::format) {
        Some(format) => format.decoded(bytes[array]),
        None => Cow::default(),
    });
    if layout[Array::Scales].is_some() {
        let [first, second, _] = Array::STATE
            .map(|array| if layout[array] == Some(Coding::Codes) { bytes[array] } else { &[] });
        let moments = blocks::decode(code, Moments { first, second }, bytes[Array::Scales]);
        for (values, mut moment) in
            values.iter_mut().zip(moments).filter(|(_, moment)| !moment.is_empty())
        {
            moment.truncate(len);
            *values = moment.into();
        }
    }
    values
}

/// The bytes of each array of state, rounded to nearest. The others are empty.
pub(crate) fn encode_state<'a>(
    layout: &Layout,
    code: SignedCode,
    values: [&'a [f32]; MAX_ARRAYS],
) -> PerArray<Cow<'a, [u8]>> {
    let mut bytes =
        PerArray::from_fn(|array| match (array, layout[array].and_then(Coding::format)) {
            (Array::State(slot), Some(format)) => format.encode(values[slot]),
            _ => Cow::default(),
        });
    if layout[Array::Scales].is_some() {
        let [first, second] = [0, 1].map(|slot| {
            let values =
                if layout[Array::State(slot)] == Some(Coding::Codes) { values[slot] } else { &[] };
            // Adding zero turns -0 into 0, whose bits the codes rely on.
            let mut padded: Vec<_> = values.iter().map(|value| value + 0.0).collect();
            padded.resize(values.len().next_multiple_of(BLOCK), 0.0);
            padded
        });
        let (mut first_codes, mut second_codes) = (vec![0; first.len()], vec![0; second.len()]);
        let mut scales = vec![0; first.len() / BLOCK];
        let codes = Moments { first: &mut first_codes[..], second: &mut second_codes[..] };
        blocks::encode(code, Moments { first: &first, second: &second }, codes, &mut scales);
        for (array, codes) in Array::STATE
            .into_iter()
            .zip([first_codes, second_codes])
            .filter(|(_, codes)| !codes.is_empty())
        {
            bytes[array] = codes.into();
        }
        bytes[Array::Scales] = bytemuck::pod_collect_to_vec(&scales).into();
    }
    bytes
}
