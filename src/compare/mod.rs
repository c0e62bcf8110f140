//! Checks an optimizer's weights and state against the f64 reference.

mod tolerance;

use std::fmt;

use crate::layout::Array;
use crate::optimizer::block_on;
use crate::{Backend, Optimizer, Reference, Result, TensorId};
pub(crate) use tolerance::f32_tolerance;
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
    /// rounding noise, the mean difference over the distance that the weights moved, or over the
    /// mean size of the state. Infinite for a NaN.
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
    let mut differences = Vec::new();
    for (id, tensor) in description.tensors() {
        let group = description.group_of(tensor);
        let alike = |twin: &&crate::Tensor| {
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
        let (got, expected) =
            (Arrays::read(optimizer, id).await?, Arrays::read(reference, id).await?);
        if got.step != expected.step {
            let (got, expected) = (got.step.into(), expected.step.into());
            differences.push(Difference::of(&tensor.name, "step", got, expected, 0.0));
        }
        let tolerance = Tolerance::new(group, expected.step);
        let pairs = got.pairs(&expected, reference, id);
        differences.extend(pairs.filter_map(|pair| tolerance.against_reference(&pair)));
    }
    Ok(Comparison::new(differences))
}

/// Holds the narrow tensors of an optimizer that [`compare`] has accepted to `twin`, the CPU path
/// after the same run. In a short tensor one close call would outweigh the tolerance.
pub(crate) async fn compare_with_twin<B: Backend>(
    optimizer: &Optimizer<B>,
    twin: &crate::CpuOptimizer,
    reference: &Reference,
) -> Result<Vec<Difference>> {
    let description = twin.description();
    let mut differences = Vec::new();
    for (id, tensor) in description.tensors().filter(|(_, tensor)| tensor.elements() >= 4096) {
        let expected = Arrays::read(twin, id).await?;
        let tolerance = Tolerance::new(description.group_of(tensor), expected.step);
        if tolerance.is_noisy() {
            let got = Arrays::read(optimizer, id).await?;
            let pairs = got.pairs(&expected, reference, id);
            differences.extend(pairs.filter_map(|pair| tolerance.against_cpu(&pair)));
        }
    }
    Ok(differences)
}

/// All that steps change in a tensor.
struct Arrays {
    step: u32,
    values: Vec<(&'static str, Array, Vec<f32>)>,
}

impl Arrays {
    async fn read<B: Backend>(optimizer: &Optimizer<B>, id: TensorId) -> Result<Self> {
        let description = optimizer.description();
        let names = description.group_of(description.tensor(id)?).rule.state_names();
        let mut state = optimizer.read_state_async(id).await?;
        let mut values = vec![("weights", Array::Weights, optimizer.read_weights_async(id).await?)];
        for (name, array) in names.into_iter().zip(Array::STATE) {
            values.extend(name.and_then(|name| Some((name, array, state.arrays.remove(name)?))));
        }
        if description.options.ema_decay.is_some() {
            values.push(("average", Array::Weights, optimizer.read_average_async(id).await?));
        }
        Ok(Self { step: state.step, values })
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
