//! The changes that a check makes to a running optimizer, and what it reads besides the weights.

use crate::error::Result;
use crate::formats::format::{Format, StateFormat};
use crate::model::description::Description;
use crate::model::group::{Group, GroupId};
use crate::model::precision::Precision;
use crate::model::tensor::{Tensor, TensorId};
use crate::optimizer::engine::{Backend, FRESH_ROW};
use crate::optimizer::handle::Optimizer;
use crate::optimizer::run::Swap;
use crate::validate::compare::comparison::Difference;
use crate::validate::reference::backend::Reference;

/// Adds and removes tensors, and takes the state through every format and back to its own.
pub(super) fn change<B: Backend>(
    optimizer: &mut Optimizer<B>,
    group: Group,
    step: usize,
) -> Result<()> {
    let in_format = |state: StateFormat| group.precision(Precision { state, ..group.precision });
    match step {
        3 => optimizer.remove_tensors(optimizer.find("short").as_slice()),
        5 => {
            let id = optimizer.add_tensor(Tensor::new("late", [4100]))?;
            optimizer.set_lr_scale(id, 0.5)
        }
        8 => optimizer.replace_group(GroupId::default(), in_format(StateFormat::F32)),
        12 => optimizer.replace_group(GroupId::default(), in_format(StateFormat::Bf16)),
        16 => optimizer.replace_group(GroupId::default(), group),
        _ => Ok(()),
    }
}

/// Shuffles and grows the rows, with some fresh ones and one origin out of range.
pub(super) async fn resize<B: Backend>(
    optimizer: &mut Optimizer<B>,
    id: TensorId,
    random: &mut fastrand::Rng,
) -> Result<()> {
    let rows = optimizer.description().tensor(id)?.rows() as u32;
    let mut origins: Vec<_> = (0..rows + rows / 3).map(|_| random.u32(..rows)).collect();
    origins.iter_mut().step_by(9).for_each(|origin| *origin = FRESH_ROW);
    origins[1] = rows;
    optimizer.resize_from_host(&[id], &origins).await
}

/// The first value whose bits differ, among arrays that are in the order of the tensors.
pub(super) fn first_difference(
    description: &Description,
    array: &str,
    got: &[Vec<f32>],
    expected: &[Vec<f32>],
) -> Option<Difference> {
    got.iter().zip(expected).zip(&description.tensors).find_map(|((got, expected), tensor)| {
        let index = (0..got.len()).find(|&at| got[at].to_bits() != expected[at].to_bits())?;
        let difference =
            Difference::of(&tensor.name, array, got[index].into(), expected[index].into(), 0.0);
        Some(Difference { index, ..difference })
    })
}

/// A swap must give what a read gives, rounded to `format`, and swapping back the weights' own bits.
pub(super) async fn check_swap<B: Backend>(
    optimizer: &mut Optimizer<B>,
    swap: Swap,
    format: Format,
) -> Result<Option<Difference>> {
    let ids: Vec<_> = optimizer.description().tensors().map(|(id, _)| id).collect();
    let (weights, read) = (
        optimizer.read_weights_async(&ids).await?,
        match swap {
            Swap::Average => optimizer.read_average_async(&ids).await?,
            _ => optimizer.read_evaluation_weights_async(&ids).await?,
        },
    );
    optimizer.swap(swap)?;
    let swapped = optimizer.read_weights_async(&ids).await?;
    optimizer.swap_back()?;
    // Evaluation weights are computed, and a device may round that sum in another way.
    let slack = if swap == Swap::Average { 0.0 } else { 4.0 * f32::EPSILON };
    let allowed = |((got, read), weights): ((&Vec<f32>, &Vec<f32>), &Vec<f32>)| {
        let [low, high] = [-slack, slack].map(|slack| {
            let edge = |(read, weight): (&f32, &f32)| match slack == 0.0 {
                true => *read,
                false => read + slack * read.abs().max(weight.abs()),
            };
            let edges: Vec<_> = read.iter().zip(weights).map(edge).collect();
            format.decoded(&format.encode(&edges)).into_owned()
        });
        let nearest = |at: usize| if got[at] > low[at] { got[at].min(high[at]) } else { low[at] };
        (0..got.len()).map(nearest).collect()
    };
    let expected: Vec<_> = swapped.iter().zip(&read).zip(&weights).map(allowed).collect();
    let (restored, description) =
        (optimizer.read_weights_async(&ids).await?, optimizer.description());
    Ok(first_difference(description, "swapped weights", &swapped, &expected)
        .or_else(|| first_difference(description, "restored weights", &restored, &weights)))
}

/// The norms that are further from the reference's than rounding explains.
pub(super) async fn compare_statistics<B: Backend>(
    optimizer: &Optimizer<B>,
    reference: &Reference,
    precision: Precision,
) -> Result<Vec<Difference>> {
    let both = [optimizer.statistics_async().await?, reference.statistics()?];
    // Narrow weights and state are noisy, and an update is the difference of two close numbers.
    let tolerances =
        if precision == Precision::default() { [1e-5, 1e-5, 1e-4] } else { [1e-5, 1e-2, 5e-2] };
    let mut differences = Vec::new();
    for (id, tensor) in reference.description().tensors() {
        let [got, expected] = both.each_ref().map(|of| {
            of.get(id).map_or([-1.0; 3], |norms| [norms.grad, norms.weight, norms.update])
        });
        for (index, name) in ["gradient norm", "weight norm", "update norm"].into_iter().enumerate()
        {
            differences.push(Difference::of(
                &tensor.name,
                name,
                got[index],
                expected[index],
                tolerances[index],
            ));
        }
    }
    differences.retain(|difference| difference.severity() > 1.0);
    Ok(differences)
}
