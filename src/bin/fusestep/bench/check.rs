//! Holds the very optimizer that is about to be timed to the reference, element by element.
//!
//! `verify` finds small errors of arithmetic on small tensors. This finds what shows only at full
//! size: elements that are skipped, stepped twice or mixed up, and a norm that misses a part.
//! Weights start at zero, so that they consist of the steps alone and no format hides a step.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Result, bail, ensure};
use fusestep::{Backend, Description, Format, Group, GroupId, Optimizer, Precision, Reference};
use fusestep::{Rule, StateFormat, StepOptions, Tensor, TensorId};
use rayon::prelude::*;

use super::data::{Data, Input};
use crate::Mismatch;

/// The second step reads the weights and the state that the first one wrote.
pub const STEPS: u32 = 2;
/// The rate and the norm to clip to. The case's own could make steps too short for f16, and other
/// numbers need no other kernels.
const LR: f64 = 1.0;
const MAX_NORM: f64 = 1.0;
/// Small tensors are read back together, up to about this many elements.
const READ_ELEMENTS: u64 = 1 << 24;
/// The reference takes 32 bytes for each parameter, so it gets about this many at a time.
const PIECE_ELEMENTS: u64 = 1 << 16;
/// What f32 arithmetic explains, as a share of a value.
const ARITHMETIC: f64 = 1e-4;

/// Steps a new optimizer that has been given `data`'s gradients, and compares it.
pub fn run<B: Backend>(optimizer: &mut Optimizer<B>, data: &Data) -> Result<()> {
    with_long_steps(optimizer, |optimizer| {
        (0..STEPS).try_for_each(|_| optimizer.step())?;
        compare(optimizer, data)
    })
}

fn group(description: &Description) -> Group {
    *description.group(GroupId::default()).expect("there is always a first group")
}

/// Does `work` with [`LR`] and [`MAX_NORM`], and then gives the optimizer its own numbers back.
pub fn with_long_steps<B: Backend>(
    optimizer: &mut Optimizer<B>,
    work: impl FnOnce(&mut Optimizer<B>) -> Result<()>,
) -> Result<()> {
    let (options, rule) = (optimizer.description().options, group(optimizer.description()).rule);
    let max_grad_norm = options.max_grad_norm.map(|_| MAX_NORM);
    optimizer.set_options(StepOptions { max_grad_norm, ..options })?;
    optimizer.set_lr(GroupId::default(), LR)?;
    work(optimizer)?;
    optimizer.set_options(options)?;
    Ok(optimizer.set_rule(GroupId::default(), rule)?)
}

/// Fails unless exactly `steps` have run, all on finite gradients.
pub fn all_applied<B: Backend>(optimizer: &Optimizer<B>, steps: u64) -> Result<()> {
    let report = optimizer.report()?;
    let (applied, non_finite) = (report.applied_steps, report.total_non_finite);
    ensure!(
        (applied.into(), non_finite) == (steps.min(u32::MAX.into()), 0),
        Mismatch(format!(
            "{applied} of {steps} steps were applied, and they met {non_finite} non-finite gradients"
        ))
    );
    Ok(())
}

fn compare<B: Backend>(optimizer: &Optimizer<B>, data: &Data) -> Result<()> {
    all_applied(optimizer, STEPS.into())?;
    let (description, norm) = (optimizer.description(), optimizer.report()?.grad_norm);
    // A piece cannot know the norm. So it clips by the reported one, which is checked last.
    let clipping = description.options.max_grad_norm.zip(norm);
    let grad_scale = clipping.map_or(1.0, |(max, norm)| (max / (norm + 1e-6)).clamp(1e-12, 1.0));
    let mut empty = Description::new(group(description));
    empty.options = StepOptions {
        max_grad_norm: None,
        skip_non_finite: description.options.measures(),
        grad_scale,
        ..description.options
    };

    let (inputs, mut squares, mut elements) = (data.inputs(description), 0.0, 0);
    let is_full = |input: &Input| {
        let before = elements / READ_ELEMENTS;
        elements += input.values.len() as u64;
        elements / READ_ELEMENTS > before
    };
    for batch in inputs.split_inclusive(is_full) {
        let ids: Vec<_> = batch.iter().map(|input| input.id).collect();
        let outcomes = Outcome::read(optimizer, &ids)?;
        let mut pieces = Vec::new();
        for (&input, got) in batch.iter().zip(&outcomes) {
            let tensor = description.tensor(input.id)?;
            pieces.extend(row_ranges(tensor, group(description).rule).map(|rows| Piece {
                tensor,
                rows,
                input,
                got,
            }));
        }
        let norms = pieces.par_iter().map(|piece| piece.compare(empty.clone()));
        squares += norms.map(|norm| Ok(norm?.powi(2))).sum::<Result<f64>>()?;
    }
    if description.options.measures() {
        let (got, expected) = (norm.unwrap_or(f64::NAN), squares.sqrt() / grad_scale);
        ensure!(
            (got - expected).abs() <= ARITHMETIC * expected,
            Mismatch(format!("the gradient norm is {got:?}, expected {expected:?}"))
        );
    }
    Ok(())
}

/// Cuts a tensor into pieces of whole rows. That is sound unless the rule's update of one row
/// depends on another row.
fn row_ranges(tensor: &Tensor, rule: Rule) -> impl Iterator<Item = Range<u64>> {
    let rows = if tensor.elements() == 0 { 0 } else { tensor.rows() };
    let most = if rule.needs_whole_tensors() { tensor.elements().max(1) } else { PIECE_ELEMENTS };
    let each = most.div_ceil(tensor.row_len().max(1));
    (0..rows).step_by(each as usize).map(move |start| start..rows.min(start + each))
}

/// All that steps change in a tensor.
struct Outcome {
    step: u32,
    arrays: BTreeMap<String, Vec<f32>>,
}

impl Outcome {
    fn read<B: Backend>(optimizer: &Optimizer<B>, ids: &[TensorId]) -> Result<Vec<Self>> {
        let mut states = optimizer.read_state(ids)?;
        let mut add = |name: &str, arrays: Vec<Vec<f32>>| {
            for (state, values) in states.iter_mut().zip(arrays) {
                state.arrays.insert(name.into(), values);
            }
        };
        add("weights", optimizer.read_weights(ids)?);
        if optimizer.description().options.ema_decay.is_some() {
            add("average", optimizer.read_average(ids)?);
        }
        Ok(states
            .into_iter()
            .map(|state| Self { step: state.step, arrays: state.arrays })
            .collect())
    }
}

/// Some rows of a tensor.
struct Piece<'a> {
    tensor: &'a Tensor,
    rows: Range<u64>,
    input: Input<'a>,
    got: &'a Outcome,
}

impl Piece<'_> {
    /// Where the rows lie in one of the tensor's arrays.
    fn within<T>(&self, array: &[T]) -> Range<usize> {
        if self.rows == (0..self.tensor.rows()) {
            return 0..array.len();
        }
        let row_len = array.len() / self.tensor.rows() as usize;
        self.rows.start as usize * row_len..self.rows.end as usize * row_len
    }

    /// Adds the rows to `description`, and steps its reference. Returns their gradients' norm.
    fn compare(&self, mut description: Description) -> Result<f64> {
        let tolerance = Tolerance::new(group(&description).precision);
        let mut part = self.tensor.clone();
        if let Some(rows) = part.shape.first_mut() {
            *rows = (self.rows.end - self.rows.start) as usize;
        }
        let id = description.add_tensor(part);
        let mut reference = Reference::new(description)?;
        let Input { values, visible, .. } = self.input;
        reference.write_grads(id, &values[self.within(values)])?;
        reference.write_mask(id, visible.map(|flags| &flags[self.within(flags)]))?;
        (0..STEPS).try_for_each(|_| reference.step())?;

        let (name, expected) = (&self.tensor.name, Outcome::read(&reference, &[id])?.remove(0));
        ensure!(
            self.got.step == expected.step,
            Mismatch(format!("tensor {name} took {} steps of {}", self.got.step, expected.step))
        );
        for ((array, got), expected) in self.got.arrays.iter().zip(expected.arrays.values()) {
            let range = self.within(got);
            let mut pairs = got[range.clone()].iter().zip(expected);
            if let Some(at) = pairs.position(|(&got, &expected)| !tolerance.allows(got, expected)) {
                let (index, expected) = (range.start + at, expected[at]);
                let got = got[index];
                bail!(Mismatch(format!(
                    "{array}[{index}] of tensor {name} is {got:?}, expected {expected:?}"
                )));
            }
        }
        Ok(reference.report()?.grad_norm.unwrap_or(0.0))
    }
}

/// How far two steps' rounding may take one element. A step more or less changes a weight by more
/// than the widest of these.
struct Tolerance {
    share: f32,
    /// For values so small that their format has few digits left, or that a device flushes them.
    floor: f32,
}

impl Tolerance {
    fn new(Precision { params, state, .. }: Precision) -> Self {
        let share = match (params, state) {
            (_, StateFormat::Int8) => 0.35,
            (Format::F32, StateFormat::F32) => ARITHMETIC as f32,
            // Rounding at random is off by up to 2⁻⁷ in bf16, and errors of the state add to it.
            _ => 1.0 / 32.0,
        };
        Self { share, floor: if params == Format::F16 { 2f32.powi(-23) } else { 1e-30 } }
    }

    /// Never true for a NaN.
    fn allows(&self, got: f32, expected: f32) -> bool {
        (got - expected).abs() <= self.share * expected.abs() + self.floor
    }
}

#[cfg(test)]
mod tests {
    use fusestep::CpuOptimizer;

    use super::super::case::{Case, Mode};
    use super::super::workload::Workload;
    use super::*;

    type Fault = fn(&mut CpuOptimizer, TensorId) -> fusestep::Result<()>;

    /// The verdict after a fault in the last tensor, which has two pieces, before or after the steps.
    fn verdict(group: Group, clips: bool, before: Fault, after: Fault) -> Result<()> {
        let workload: Workload = "2x7,1x0,1x2100x32".parse().unwrap();
        let options = StepOptions { max_grad_norm: clips.then_some(1e-9), ..Default::default() };
        let case = Case { mode: Mode { group, options }, workload: &workload, shape: None };
        let mut optimizer = CpuOptimizer::new(case.description()).unwrap();
        let last = optimizer.description().tensors().last().unwrap().0;
        let data = Data::write_grads(&mut optimizer, &case).unwrap();
        before(&mut optimizer, last).unwrap();
        with_long_steps(&mut optimizer, |optimizer| {
            (0..STEPS).for_each(|_| optimizer.step().unwrap());
            after(optimizer, last).unwrap();
            compare(optimizer, &data)
        })
    }

    const NONE: Fault = |_, _| Ok(());

    fn assert_mismatch(verdict: Result<()>, cause: &str) {
        let error = verdict.unwrap_err();
        assert!(error.is::<Mismatch>() && error.to_string().contains(cause), "{error}");
    }

    #[test]
    fn one_element_that_misses_a_step_fails_in_every_rule_and_format() {
        let f16 = Precision { params: Format::F16, grads: Format::F16, ..Precision::default() };
        let halve_last_weight: Fault = |optimizer, id| {
            let mut weights = optimizer.read_weights(id)?;
            *weights.last_mut().unwrap() /= 2.0;
            optimizer.write_weights(id, &weights)
        };
        for rule in Rule::all().into_iter().filter(|rule| !rule.needs_matrices()) {
            for precision in [Precision::default(), Precision::BF16, Precision::COMPACT, f16] {
                let group = Group::new(rule).precision(precision);
                for clips in [false, true].into_iter().filter(|_| rule.supports(precision.state)) {
                    verdict(group, clips, NONE, NONE).unwrap();
                    let verdict = verdict(group, clips, NONE, halve_last_weight);
                    assert_mismatch(verdict, "weights[67199] of tensor 3");
                }
            }
        }
    }

    #[test]
    fn wrong_state_counts_and_norms_fail() {
        let adam = Group::new(fusestep::Adam::default());
        let skip_last_row: Fault =
            |optimizer, id| optimizer.write_mask(id, Some(&[vec![1; 2099], vec![0]].concat()));
        assert_mismatch(verdict(adam, false, skip_last_row, NONE), "exp_avg[67168]");
        let recount: Fault = |optimizer, id| {
            optimizer.write_state(id, &fusestep::State { step: 1, ..optimizer.read_state(id)? })
        };
        assert_mismatch(verdict(adam, false, NONE, recount), "took 1 steps of 2");
        assert_mismatch(
            verdict(adam, false, NONE, |optimizer, _| optimizer.step()),
            "3 of 2 steps",
        );

        // Gradients that are clipped by value give the same steps, so only the norm can tell.
        let double_grads: Fault = |optimizer, id| {
            let options = optimizer.description().options;
            let (max_grad_value, skip_non_finite) = (Some(0.1), true);
            optimizer.set_options(StepOptions { max_grad_value, skip_non_finite, ..options })?;
            let doubled: Vec<_> = optimizer.read_grads(id)?.iter().map(|grad| 2.0 * grad).collect();
            optimizer.write_grads(id, &doubled)
        };
        assert_mismatch(verdict(adam, false, double_grads, NONE), "the gradient norm");
    }
}
