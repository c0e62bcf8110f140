//! Checks an optimizer's weights and state against the f64 reference.

pub(super) mod tolerance;

use std::fmt;

use crate::cpu::backend::{CpuOptimizer, Reference};
use crate::error::Result;
use crate::model::description::{Tensor, TensorId};
use crate::model::layout::Array;
use crate::optimizer::blocking::block_on;
use crate::optimizer::engine::Backend;
use crate::optimizer::handle::Optimizer;
use crate::optimizer::transfer::write::State;
use tolerance::{Pair, Tolerance};

/// Where an expected value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Yardstick {
    /// The f64 [`Reference`].
    Reference,
    /// The CPU path in the same narrow formats, which [`verify`](crate::verify) runs as well.
    Cpu,
}

/// How far one array of one tensor is from the reference.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// The tensor's name.
    pub tensor: String,
    /// `weights`, `average`, `step`, or the name of an array of state.
    pub array: String,
    /// The element that is furthest off.
    pub index: usize,
    /// Its value.
    pub got: f32,
    /// The value that it should have.
    pub expected: f32,
    /// What gave that value.
    pub against: Yardstick,
    /// In f32, the largest difference over the array's largest value. Where narrow formats add
    /// rounding noise, the mean or the largest difference, whichever is nearer its limit, over the
    /// distance that the weights moved or the size of the state. Infinite for a NaN.
    pub error: f64,
    /// The largest `error` that passes.
    pub tolerance: f64,
}

impl Difference {
    /// For one number, such as a count.
    pub(crate) fn of(tensor: &str, array: &str, got: f64, expected: f64, tolerance: f64) -> Self {
        let error = if got == expected { 0.0 } else { (got / expected - 1.0).abs() };
        Self {
            tensor: tensor.to_owned(),
            array: array.to_owned(),
            index: 0,
            got: got as f32,
            expected: expected as f32,
            against: Yardstick::Reference,
            error: if error.is_nan() { f64::INFINITY } else { error },
            tolerance,
        }
    }

    /// The share of the tolerance that the error takes up: above 1 is a mismatch.
    pub fn severity(&self) -> f64 {
        if self.error == 0.0 { 0.0 } else { self.error / self.tolerance }
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tensor, array, index, got, expected, against, error, tolerance } = self;
        let source = if *against == Yardstick::Cpu { " as on the CPU path" } else { "" };
        write!(
            out,
            "error {error:.1e} (tolerance {tolerance:.1e}) in {tensor:?} {array}[{index}]: {got:?}, expected {expected:?}{source}"
        )
    }
}

/// The result of [`compare`].
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
#[must_use]
#[non_exhaustive]
pub struct Comparison {
    /// One for each array of each tensor, the most severe first.
    pub differences: Vec<Difference>,
}

impl Comparison {
    pub(crate) fn new(mut differences: Vec<Difference>) -> Self {
        differences.sort_by(|a, b| b.severity().total_cmp(&a.severity()));
        Self { differences }
    }

    /// The difference that is largest against its tolerance.
    pub fn worst(&self) -> Option<&Difference> {
        self.differences.first()
    }

    /// Whether every difference is within its tolerance.
    pub fn passed(&self) -> bool {
        self.differences.iter().all(|difference| difference.severity() <= 1.0)
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.worst() {
            Some(worst) => {
                write!(out, "{}: worst {worst}", if self.passed() { "passed" } else { "MISMATCH" })
            }
            None => write!(out, "nothing to compare"),
        }
    }
}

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
    if let Some(extra) = theirs.tensors.get(description.tensors.len()) {
        return Err(extra.invalid("only the reference has it"));
    }
    for (id, tensor) in description.tensors() {
        let group = description.group_of(tensor);
        let alike = |twin: &&Tensor| {
            (&twin.name, &twin.shape) == (&tensor.name, &tensor.shape)
                && theirs.group_of(twin).rule.state_names() == group.rule.state_names()
        };
        if theirs.tensors.get(id.0).filter(alike).is_none() {
            return Err(tensor.invalid(
                "the reference has no tensor of this name, shape and state in its place",
            ));
        }
        if description.options.ema_decay.is_some() {
            theirs.check_average(id)?;
        }
    }
    let applied_steps = reference.report()?.applied_steps;
    let mut differences = Vec::new();
    let mut judge = |id: TensorId, got: &Arrays, expected: &Arrays| {
        let tensor = &description.tensors[id.0];
        if got.step != expected.step {
            let (got, expected) = (got.step.into(), expected.step.into());
            differences.push(Difference::of(&tensor.name, "step", got, expected, 0.0));
        }
        differences.extend(got.pairs(expected, reference, id).filter_map(|pair| {
            // The average also moves in steps that the tensor sits out.
            let steps = expected.step.max(if pair.name == "average" { applied_steps } else { 0 });
            Tolerance::new(description.group_of(tensor), steps).against_reference(&pair)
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
    let mut judge = |id: TensorId, got: &Arrays, expected: &Arrays| {
        let tolerance =
            Tolerance::new(description.group_of(&description.tensors[id.0]), expected.step);
        let pairs = got.pairs(expected, reference, id).filter(|_| tolerance.is_noisy());
        differences.extend(pairs.filter_map(|pair| tolerance.against_cpu(&pair)));
    };
    read_both(optimizer, twin, &mut judge).await?;
    Ok(differences)
}

/// Hands each tensor's arrays to `judge`. Small tensors are read together, to share round trips.
async fn read_both(
    got: &Optimizer<impl Backend>,
    expected: &Optimizer<impl Backend>,
    judge: &mut impl FnMut(TensorId, &Arrays, &Arrays),
) -> Result<()> {
    const BATCH: u64 = 1 << 20;
    let (description, mut elements) = (got.description(), 0);
    let ids: Vec<_> = description.tensors().map(|(id, _)| id).collect();
    let ends_batch = |id: &TensorId| {
        elements += description.tensors[id.0].elements();
        let full = elements >= BATCH;
        elements *= u64::from(!full);
        full
    };
    for ids in ids.split_inclusive(ends_batch) {
        let both =
            Arrays::read(got, ids).await?.into_iter().zip(Arrays::read(expected, ids).await?);
        ids.iter().zip(both).for_each(|(&id, (got, expected))| judge(id, &got, &expected));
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
        let gather = |((id, mut state), weights): ((&TensorId, State), _)| {
            let names = description.group_of(&description.tensors[id.0]).rule.state_names();
            let mut values = vec![("weights", Array::Weights, weights)];
            for (name, array) in names.into_iter().zip(Array::STATE) {
                values
                    .extend(name.and_then(|name| Some((name, array, state.arrays.remove(name)?))));
            }
            values.extend(averages.next().map(|average| ("average", Array::Weights, average)));
            Self { step: state.step, values }
        };
        Ok(ids.iter().zip(states).zip(weights).map(gather).collect())
    }

    fn pairs<'a>(
        &'a self,
        expected: &'a Self,
        reference: &'a Reference,
        id: TensorId,
    ) -> impl Iterator<Item = Pair<'a>> {
        let (tensor, history) =
            (&reference.description().tensors[id.0].name, reference.history(id));
        self.values.iter().zip(&expected.values).map(move |((name, array, got), (.., expected))| {
            Pair { tensor, name, array: *array, got, expected, history }
        })
    }
}
