//! A step is judged by a new reference, which starts from the model and takes only that step.

use fusestep::*;

use super::model::*;
use super::{Subject, Trial, judged};
use crate::runs::assert_close;

impl Model {
    /// The reference after one step. The schedule and the loss scale are given to it as plain factors.
    fn stepped(&self) -> Reference {
        let (mut description, options) = (self.describe(self.tensors.keys()).0, self.options);
        description.options = StepOptions {
            loss_scale: None,
            skip_non_finite: options.measures(),
            grad_scale: options.grad_scale / f64::from(self.progress.loss_scale),
            schedule: Schedule::default(),
            lr_scale: options.lr_scale * options.schedule.factor(self.progress.in_schedule),
            ..options
        };
        let mut reference = Reference::new(description).unwrap();
        for (name, member) in &self.tensors {
            let id = reference.find(name).unwrap();
            reference.write_weights(id, &member.weights).unwrap();
            reference.write_grads(id, &member.grads).unwrap();
            reference.write_state(id, &self.state_of(member)).unwrap();
            reference.write_mask(id, member.mask.as_deref()).unwrap();
            reference.set_frozen(id, member.settings.frozen).unwrap();
            reference.set_lr_scale(id, member.settings.lr_scale).unwrap();
            reference.set_column_rates(id, member.settings.column_rates.as_deref()).unwrap();
        }
        reference.step().unwrap();
        reference
    }

    fn count(&mut self, skipped: bool) {
        let progress = &mut self.progress;
        progress.skipped += u32::from(skipped);
        progress.applied += u32::from(!skipped);
        progress.in_schedule += u32::from(!skipped);
        if let Some(LossScale::Dynamic(dynamic)) = self.options.loss_scale {
            progress.good_steps += 1;
            if skipped || progress.good_steps == dynamic.growth_interval {
                progress.loss_scale *= if skipped { 0.5 } else { 2.0 };
                progress.good_steps = 0;
            }
        }
    }
}

impl<B: Subject> Trial<'_, B> {
    fn step_either_way(&mut self) -> Result<()> {
        if self.random.bool() {
            self.optimizer.step()
        } else {
            B::step_otherwise(&mut self.optimizer)
        }
    }

    /// Gives most tensors new gradients, and now and then one that overflowed.
    fn feed(&mut self) {
        for name in self.model.tensors.keys().cloned().collect::<Vec<_>>() {
            let (id, tensor) =
                (self.optimizer.find(&name).unwrap(), self.model.tensors[&name].tensor.clone());
            let (format, scale) = (self.stored(tensor.group).grads, self.model.progress.loss_scale);
            let mut grads: Vec<_> = self
                .values(tensor.elements())
                .iter()
                .map(|value| round(format, value * scale))
                .collect();
            if let (Some(grad), 0) = (grads.last_mut(), self.random.u32(..30)) {
                *grad = f32::INFINITY;
            }
            if self.random.u32(..8) != 0 {
                self.optimizer.write_grads(id, &grads).unwrap();
                self.model.tensors.get_mut(&name).unwrap().grads = grads;
            }
        }
    }

    pub fn step(&mut self) -> Result<()> {
        let waits = |member: &Member| member.needs_mask && !member.settings.frozen;
        if self.model.swapped || self.model.tensors.values().any(waits) {
            judged(self.step_either_way(), false).unwrap_err();
            for (name, member) in self.model.tensors.iter_mut().filter(|(_, member)| waits(member))
            {
                member.needs_mask = false;
                self.optimizer.write_mask(self.optimizer.find(name).unwrap(), None).unwrap();
            }
            return Ok(());
        }
        self.feed();
        self.step_either_way().unwrap();
        let reference = self.model.stepped();
        let (report, expected) = (self.optimizer.report().unwrap(), reference.report().unwrap());
        assert_eq!((report.skipped, report.non_finite), (expected.skipped, expected.non_finite));
        assert_close(report.lr, expected.lr.into(), 1e-5);
        assert_close(report.grad_norm.unwrap_or(-1.0), expected.grad_norm.unwrap_or(-1.0), 1e-4);
        self.model.count(report.skipped);

        let options = self.model.options;
        let statistics = [self.optimizer.statistics().unwrap(), reference.statistics().unwrap()];
        for (name, member) in &mut self.model.tensors {
            let id = reference.find(name).unwrap();
            let stored = self.optimizer.description().group(member.tensor.group).unwrap().precision;
            let norms = statistics.each_ref().map(|of| {
                of.get(id)
                    .map(|norms| [norms.grad, norms.weight, norms.update].map(|norm| norm as f32))
            });
            assert_eq!(
                norms[0].is_some(),
                options.statistics && !report.skipped && !member.settings.frozen
            );
            assert_near(
                norms[0].as_slice().as_flattened(),
                norms[1].as_slice().as_flattened(),
                (1e-3, 1e-6),
                (name, "norms"),
            );
            if options.zero_grads {
                member.grads.fill(0.0);
            }
            if !member.settings.frozen {
                let (weights, state) = (
                    self.optimizer.read_weights(id).unwrap(),
                    self.optimizer.read_state(id).unwrap(),
                );
                let mut expected = reference.read_weights(id).unwrap();
                if self.optimizer.description().group(member.tensor.group).unwrap().rule.name()
                    == "lion"
                {
                    // Where the sign of almost zero is taken, either one is right.
                    let flipped =
                        expected.iter_mut().zip(&weights).filter(|(a, b)| (**a - **b).abs() > 1e-3);
                    flipped.take(weights.len() / 1000).for_each(|(expected, &got)| *expected = got);
                }
                // A step can cancel a weight, and then errs by the size that it had.
                let size = member.weights.iter().fold(0.125, |size, weight| weight.abs().max(size));
                let with_size = |weights: &[f32]| [weights, &[size]].concat();
                assert_near(
                    &with_size(&weights),
                    &with_size(&expected),
                    weight_tolerance(stored),
                    (name, "weights"),
                );
                assert_state_near(&state, &reference.read_state(id).unwrap(), stored.state, name);
                assert!(!report.skipped || weights == member.weights);
                (member.weights, member.state) = (weights, Some(state));
            }
            if let Some(decay) = options.ema_decay.filter(|_| !report.skipped) {
                let moved = |(average, &weight): (&Option<f32>, &f32)| {
                    average.map_or(weight, |old| old + (1.0 - decay as f32) * (weight - old))
                };
                let expected: Vec<_> =
                    member.average.iter().zip(&member.weights).map(moved).collect();
                let got = self.optimizer.read_average(id).unwrap();
                // The average takes in a weight before that is rounded.
                let (share, floor) = weight_tolerance(stored);
                assert_near(
                    &[&got[..], &member.weights, &[0.125]].concat(),
                    &[&expected[..], &member.weights, &[0.125]].concat(),
                    (0.0, share + floor),
                    (name, "average"),
                );
                member.average = got.into_iter().map(Some).collect();
            }
        }
        Ok(())
    }
}
