//! Checks Muon at the full size of a workload, where the reference's plain loops would take minutes.
//!
//! Each gradient is a column of random signs times a row of them. Its one singular value goes
//! through the iteration as a 1 × 1 matrix does, so the reference of that gives every weight.

use anyhow::{Result, bail};
use fusestep::{Backend, Description, Optimizer, Reference, Tensor};

use super::case::Case;
use crate::Mismatch;

/// Rounding a weight to bf16 explains 2⁻⁷ of it, and the iteration in f32 less.
const TOLERANCE: f32 = 1.0 / 64.0;

fn signs(tensor: &Tensor, seed: usize) -> impl Iterator<Item = f32> + use<> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let row: Vec<_> = (0..tensor.row_len()).map(|_| random.bool()).collect();
    (0..tensor.rows()).flat_map(move |_| {
        let flips = random.bool();
        row.clone().into_iter().map(move |sign| if sign == flips { 1.0 } else { -1.0 })
    })
}

/// Takes a new optimizer's first step, and compares it.
pub fn run<B: Backend>(optimizer: &mut Optimizer<B>, case: &Case) -> Result<()> {
    let rule = case.mode.group.rule;
    let mut description = Description::new(rule.with_lr(1.0));
    let single = description.add_tensor(Tensor::new("single", [1, 1]));
    let mut reference = Reference::new(description)?;
    reference.write_grads(single, &[1.0])?;
    reference.step()?;
    let single = reference.read_weights(single)?[0];

    let description = optimizer.description().clone();
    let scale = case.mode.safe_loss_scale().unwrap_or(1.0) as f32;
    for (seed, (id, tensor)) in description.tensors().enumerate() {
        let grads: Vec<_> = signs(tensor, seed).map(|sign| sign * scale).collect();
        optimizer.write_grads(id, &grads)?;
    }
    super::check::with_long_steps(optimizer, |optimizer| Ok(optimizer.step()?))?;
    for (seed, (id, tensor)) in description.tensors().enumerate() {
        let tallness = (tensor.rows() as f32 / tensor.row_len() as f32).max(1.0);
        let size = single * (tallness / tensor.elements() as f32).sqrt();
        let expected = signs(tensor, seed).map(|sign| sign * size);
        for (index, (got, expected)) in
            optimizer.read_weights(id)?.into_iter().zip(expected).enumerate()
        {
            let is_close = (got - expected).abs() <= TOLERANCE * expected.abs();
            if !is_close {
                let name = &tensor.name;
                bail!(Mismatch(format!(
                    "weights[{index}] of tensor {name} is {got:?}, expected {expected:?}"
                )));
            }
        }
    }
    Ok(())
}
