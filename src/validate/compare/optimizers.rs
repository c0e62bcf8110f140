//! Checks an optimizer's weights and state against the f64 reference.

use super::comparison::{Comparison, Difference};
use super::tolerance::{Allowance, Pair};
use crate::cpu::backend::CpuOptimizer;
use crate::error::Result;
use crate::model::description::Description;
use crate::model::layout::Array;
use crate::model::tensor::{Tensor, TensorId};
use crate::optimizer::blocking::block_on;
use crate::optimizer::engine::Backend;
use crate::optimizer::handle::Optimizer;
use crate::optimizer::transfer::values::State;
use crate::rules::table::Rule;
use crate::validate::reference::backend::Reference;

/// Compares every tensor's weights, state, step count and average with `reference`, which has
/// been made from the same description and given the same weights, gradients and steps.
/// `docs/validation.md` gives the tolerances and their limits.
///
/// ```
/// use fusestep::{Adam, CpuOptimizer, Description, Reference, Tensor, compare};
///
/// let mut description = Description::new(Adam::default());
/// let id = description.add_tensor(Tensor::new("w", [3]));
/// let mut optimizer = CpuOptimizer::new(description.clone())?;
/// let mut reference = Reference::new(description)?;
/// optimizer.write_grads(id, &[1.0, -2.0, 3.0])?;
/// reference.write_grads(id, &[1.0, -2.0, 3.0])?;
/// optimizer.step()?;
/// reference.step()?;
/// let comparison = compare(&optimizer, &reference)?;
/// assert!(comparison.passed(), "{comparison}");
/// # Ok::<(), fusestep::Error>(())
/// ```
pub fn compare<B: Backend>(optimizer: &Optimizer<B>, reference: &Reference) -> Result<Comparison> {
    block_on(compare_async(optimizer, reference))
}

/// [`compare`] without blocking.
pub async fn compare_async<B: Backend>(
    optimizer: &Optimizer<B>,
    reference: &Reference,
) -> Result<Comparison> {
    let (description, theirs) = (optimizer.description(), reference.description());
    if let Some(extra) = theirs.tensors.iter().find(|twin| description.find(&twin.name).is_none()) {
        return Err(extra.invalid("only the reference has it"));
    }
    for (id, tensor) in description.tensors() {
        let state = |of: &Description, tensor: &Tensor| {
            of.group_of(tensor).rule.state_shapes(&tensor.shape)
        };
        let alike = |twin: &Tensor| {
            twin.shape == tensor.shape && state(theirs, twin) == state(description, tensor)
        };
        if !theirs.tensor(id).is_ok_and(alike) {
            return Err(tensor.invalid("the reference has no tensor of this name, shape and state"));
        }
        if description.options.ema_decay.is_some() {
            theirs.check_average(tensor)?;
        }
    }
    let applied_steps = reference.report()?.applied_steps;
    let mut differences = Vec::new();
    let mut judge = |tensor: &Tensor, got: &Arrays, expected: &Arrays| {
        if got.step != expected.step {
            let (got, expected) = (got.step.into(), expected.step.into());
            differences.push(Difference::of(&tensor.name, "step", got, expected, 0.0));
        }
        differences.extend(got.pairs(expected, reference, tensor).filter_map(|pair| {
            // The average also moves in steps that the tensor sits out.
            let steps = expected.step.max(if pair.name == "average" { applied_steps } else { 0 });
            Allowance::new(description.group_of(tensor), steps).against_reference(&pair)
        }));
    };
    read_both(optimizer, reference, &mut judge).await?;
    Ok(Comparison::new(differences))
}

/// Holds the narrow tensors of an optimizer that [`compare`] has accepted to `twin`, the CPU path
/// after the same run.
pub(crate) async fn compare_with_twin<B: Backend>(
    optimizer: &Optimizer<B>,
    twin: &CpuOptimizer,
    reference: &Reference,
) -> Result<Vec<Difference>> {
    let description = twin.description();
    let mut differences = Vec::new();
    let mut judge = |tensor: &Tensor, got: &Arrays, expected: &Arrays| {
        let tolerance = Allowance::new(description.group_of(tensor), expected.step);
        let pairs = got.pairs(expected, reference, tensor).filter(|_| tolerance.is_noisy());
        differences.extend(pairs.filter_map(|pair| tolerance.against_cpu(&pair)));
    };
    read_both(optimizer, twin, &mut judge).await?;
    Ok(differences)
}

/// Hands each tensor's arrays to `judge`. Small tensors are read together, to share round trips.
async fn read_both(
    got: &Optimizer<impl Backend>,
    expected: &Optimizer<impl Backend>,
    judge: &mut impl FnMut(&Tensor, &Arrays, &Arrays),
) -> Result<()> {
    const BATCH: u64 = 1 << 20;
    let (description, mut elements) = (got.description(), 0);
    let ends_batch = |tensor: &Tensor| {
        elements += tensor.elements();
        let full = elements >= BATCH;
        elements *= u64::from(!full);
        full
    };
    for tensors in description.tensors.split_inclusive(ends_batch) {
        let ids: Vec<_> = tensors.iter().map(Tensor::id).collect();
        let both =
            Arrays::read(got, &ids).await?.into_iter().zip(Arrays::read(expected, &ids).await?);
        tensors
            .iter()
            .zip(both)
            .for_each(|(tensor, (got, expected))| judge(tensor, &got, &expected));
    }
    Ok(())
}

/// All that steps change in a tensor.
struct Arrays {
    step: u32,
    values: Vec<(&'static str, Array, Vec<f32>)>,
}

impl Arrays {
    async fn read<B: Backend>(optimizer: &Optimizer<B>, ids: &[TensorId]) -> Result<Vec<Self>> {
        let description = optimizer.description();
        let (states, weights) =
            (optimizer.read_state_async(ids).await?, optimizer.read_weights_async(ids).await?);
        let averaged = if description.options.ema_decay.is_some() { ids } else { &[] };
        let mut averages = optimizer.read_average_async(averaged).await?.into_iter();
        let gather = |((&id, mut state), weights): ((&TensorId, State), _)| {
            let tensor = description.tensor(id)?;
            let mut values = vec![("weights", Array::Weights, weights)];
            for (name, array) in named_state(&description.group_of(tensor).rule, &tensor.shape) {
                values.extend(state.arrays.remove(name).map(|state| (name, array, state)));
            }
            values.extend(averages.next().map(|average| ("average", Array::Weights, average)));
            Ok(Self { step: state.step, values })
        };
        ids.iter().zip(states).zip(weights).map(gather).collect()
    }

    fn pairs<'a>(
        &'a self,
        expected: &'a Self,
        reference: &'a Reference,
        tensor: &'a Tensor,
    ) -> impl Iterator<Item = Pair<'a>> {
        let position = reference.description().position_named(&tensor.name);
        let (tensor, history) = (
            &tensor.name,
            &reference.run.records[position.expect("both have the same tensors")].home.history,
        );
        self.values.iter().zip(&expected.values).map(move |((name, array, got), (.., expected))| {
            Pair { tensor, name, array: *array, got, expected, history }
        })
    }
}

/// The names of the rule's state, each with the array whose history it is judged by. A running
/// scalar has none, which the scales stand for.
fn named_state(rule: &Rule, shape: &[usize]) -> impl Iterator<Item = (&'static str, Array)> {
    let arrays = rule
        .arrays_of(shape)
        .into_iter()
        .zip(Array::STATE)
        .filter_map(|(declared, array)| Some((declared?.name, array)));
    arrays.chain(rule.declaration().running().iter().map(|scalar| (scalar.name, Array::Scales)))
}
