//! Every declaration keeps to what the backends can store.

use super::declaration::{Extent, MAX_ARRAYS, MAX_RUNNING};
use super::table::Rule;
use crate::formats::format::StateFormat;

#[test]
fn declared_state_fits_the_backends() {
    for rule in Rule::variants() {
        let (declaration, name) = (rule.declaration(), rule.name());
        let (arrays, running) = (declaration.arrays(), declaration.running());
        assert!(arrays.len() <= MAX_ARRAYS && running.len() <= MAX_RUNNING, "{name}");
        assert!(
            arrays.iter().all(|array| array.extent != Extent::Tensor),
            "{name}: scalars come last"
        );
        assert!(
            arrays.iter().rev().skip(1).all(|array| !array.stays_f32),
            "{name}: only the last stays f32"
        );
        let is_last_and_wide = |slot: usize| slot + 1 == arrays.len() && arrays[slot].stays_f32;
        assert!(rule.spec().evaluation.is_none_or(|of| is_last_and_wide(of.slot)), "{name}");
        let last_kept = rule.arrays().iter().rposition(Option::is_some);
        assert!(rule.pooling().is_none_or(|pooling| Some(pooling.slot) == last_kept), "{name}");
        let coded = rule
            .arrays()
            .map(|array| array.filter(|array| !array.stays_f32).map(|array| array.signed));
        let can_be_coded =
            matches!(coded, [None, None, None] | [Some(true), None | Some(false), None]);
        assert!(
            can_be_coded || !rule.supports(StateFormat::Int8),
            "{name}: 8-bit state is a moment and its square"
        );
    }
}
