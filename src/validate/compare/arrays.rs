//! Checks plain arrays, such as the results of someone's own kernel.

use super::comparison::{Comparison, Difference, severity};
use crate::check;
use crate::error::Result;
use crate::model::tensor::TensorId;
use crate::validate::reference::backend::Reference;

/// A value passes if it is within `abs + rel·|expected|` of the expected one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tolerance {
    /// The part that is the same for every value.
    pub abs: f64,
    /// The part that grows with the expected value.
    pub rel: f64,
}

/// Compares arrays that you computed with those of the reference's tensor `id`.
///
/// Each is named `weights`, `average`, or as in the tensor's [`State`](crate::State). Give the state
/// too, since a wrong moment can take many steps to show in the weights. A NaN never passes.
pub fn compare_arrays(
    reference: &Reference,
    id: TensorId,
    arrays: &[(&str, &[f32])],
    tolerance: Tolerance,
) -> Result<Comparison> {
    let Tolerance { abs, rel } = tolerance;
    check::between("abs", abs, 0.0, f32::MAX.into())
        .and_then(|()| check::between("rel", rel, 0.0, 1.0))
        .map_err(|problem| problem.of("tolerance"))?;
    let (tensor, state) = (reference.description().tensor(id)?, reference.read_state(id)?);
    if arrays.is_empty() {
        return Err(tensor.invalid("no array was given to compare"));
    }
    let mut differences = Vec::new();
    for &(array, got) in arrays {
        let expected = match (array, state.arrays.get(array)) {
            ("weights", _) => &reference.read_weights(id)?,
            ("average", _) => &reference.read_average(id)?,
            (_, Some(values)) => values,
            _ => {
                return Err(tensor.invalid(format!(
                    "it has no array {array:?}; its state has {:?}",
                    state.arrays.keys()
                )));
            }
        };
        tensor.check_len("values", expected.len() as u64, got.len() as u64)?;
        let gaps = got.iter().zip(expected).map(|(&got, &expected)| {
            let gap = (f64::from(got) - f64::from(expected)).abs();
            (if gap.is_nan() { f64::INFINITY } else { gap }, abs + rel * f64::from(expected).abs())
        });
        let worst = gaps
            .enumerate()
            .max_by(|(_, a), (_, b)| severity(a.0, a.1).total_cmp(&severity(b.0, b.1)));
        differences.extend(worst.map(|(index, (error, tolerance))| Difference {
            index,
            error,
            ..Difference::of(
                &tensor.name,
                array,
                got[index].into(),
                expected[index].into(),
                tolerance,
            )
        }));
    }
    Ok(Comparison::new(differences))
}
