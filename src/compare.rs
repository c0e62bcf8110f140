//! Checks an optimizer's weights and state against the f64 reference.

use std::fmt;

use crate::optimizer::block_on;
use crate::{Backend, Format, Group, Optimizer, Reference, Result, StateFormat};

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
    /// Its value in the reference.
    pub expected: f32,
    /// In f32, the largest difference over the array's largest value. Where narrow formats add
    /// rounding noise, the root mean square difference over the same. Infinite for a NaN.
    pub error: f64,
    /// The largest `error` that passes.
    pub tolerance: f64,
}

impl Difference {
    /// The share of the tolerance that the error takes up: above 1 is a mismatch.
    pub fn severity(&self) -> f64 {
        if self.error == 0.0 { 0.0 } else { self.error / self.tolerance }
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tensor, array, index, got, expected, error, tolerance } = self;
        write!(
            out,
            "error {error:.1e} (tolerance {tolerance:.1e}) in {tensor:?} {array}[{index}]: {got:?}, expected {expected:?}"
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

/// What rounding allows in a group after `steps` steps. `docs/validation.md` gives the reasons.
#[derive(Clone, Copy)]
struct Tolerance {
    limit: f64,
    statistical: bool,
}

impl Tolerance {
    fn new(group: &Group, steps: u32) -> Self {
        let precision = group.precision;
        let walk = f64::from(steps.max(20)).sqrt();
        let weights = match precision.params {
            _ if precision.has_master() => 0.0,
            Format::F32 => 0.0,
            Format::Bf16 => 2f64.powi(-8),
            Format::F16 => 2f64.powi(-11),
        };
        let state = match precision.state {
            _ if group.rule.spec().keeps == [false; 3] => 0.0,
            StateFormat::F32 => 0.0,
            StateFormat::Bf16 => 2f64.powi(-8),
            StateFormat::Int8 => 2f64.powi(-5),
        };
        let unit = f64::max(weights, state);
        match unit > 0.0 {
            true => Self { limit: unit * walk, statistical: true },
            false => Self { limit: 7.0 * 2f64.powi(-24) * walk, statistical: false },
        }
    }

    fn apply(self, tensor: &str, array: &str, got: &[f32], expected: &[f32]) -> Option<Difference> {
        let gaps = got.iter().zip(expected).map(|(&got, &expected)| {
            let gap = (f64::from(got) - f64::from(expected)).abs();
            if gap.is_nan() { f64::INFINITY } else { gap }
        });
        let (index, largest) = gaps
            .clone()
            .enumerate()
            .reduce(|worst, next| if next.1 > worst.1 { next } else { worst })?;
        let mean_square = || gaps.map(|gap| gap * gap).sum::<f64>() / got.len() as f64;
        let gap = if self.statistical { mean_square().sqrt() } else { largest };
        // The floor forgives subnormals, which a device may flush.
        let scale = expected.iter().fold(1e-30, |scale, value| value.abs().max(scale));
        let error = if gap.is_finite() { gap / f64::from(scale) } else { gap };
        let (tensor, array) = (tensor.to_owned(), array.to_owned());
        Some(Difference {
            tensor,
            array,
            index,
            got: got[index],
            expected: expected[index],
            error,
            tolerance: self.limit,
        })
    }
}

/// Compares every tensor's weights, state, step count and average with `reference`, which has
/// been made from the same description and given the same weights, gradients and steps.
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
        let (state, expected) = (optimizer.read_state_async(id).await?, reference.read_state(id)?);
        let tolerance = Tolerance::new(group, expected.step);
        let name = &tensor.name;
        let exact = Tolerance { limit: 0.0, statistical: false };
        differences.extend(
            exact
                .apply(name, "step", &[state.step as f32], &[expected.step as f32])
                .filter(|_| state.step != expected.step),
        );
        differences.extend(tolerance.apply(
            name,
            "weights",
            &optimizer.read_weights_async(id).await?,
            &reference.read_weights(id)?,
        ));
        for (array, values) in &state.arrays {
            differences.extend(tolerance.apply(name, array, values, &expected.arrays[array]));
        }
        if description.options.ema_decay.is_some() {
            differences.extend(tolerance.apply(
                name,
                "average",
                &optimizer.read_average_async(id).await?,
                &reference.read_average(id)?,
            ));
        }
    }
    differences.sort_by(|a, b| b.severity().total_cmp(&a.severity()));
    Ok(Comparison { differences })
}
