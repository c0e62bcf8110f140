//! Saves, and loads into a run that has changed since.

use fusestep::*;

use super::model::{Progress, *};
use super::{Subject, Trial, judged};

impl<B: Subject> Trial<'_, B> {
    pub fn save(&mut self) -> Result<()> {
        let mut bytes = Vec::new();
        judged(self.optimizer.save_to(&mut bytes, Weights::All), !self.model.swapped)?;
        self.saves.push((bytes, self.model.clone()));
        Ok(())
    }

    /// Goes on in a new optimizer, whose tensors are in another order.
    pub fn reopen(&mut self) -> Result<()> {
        self.save()?;
        let mut names: Vec<_> = self.model.tensors.keys().collect();
        self.random.shuffle(&mut names);
        let (description, stand_ins) = self.model.describe(names);
        self.optimizer = (self.new)(description).unwrap();
        stand_ins.into_iter().for_each(|id| self.optimizer.remove_group(id).unwrap());
        for (name, member) in &mut self.model.tensors {
            let id = self.optimizer.find(name).unwrap();
            B::lend(&mut self.optimizer, id);
            member.grads.fill(0.0);
            (member.mask, member.needs_mask) = (None, false);
        }
        let checkpoint = Checkpoint::from_bytes(&self.saves.last().unwrap().0).unwrap();
        judged(self.optimizer.load_from(&checkpoint, LoadOptions::default()), true)
    }

    pub fn load(&mut self) -> Result<()> {
        let recent = &self.saves[self.saves.len().saturating_sub(3)..];
        let Some((bytes, saved)) = self.random.choice(recent).cloned() else { return self.save() };
        let [keep_options, allow_narrowing, restart_schedule, strictly] =
            [2, 2, 5, 3].map(|odds| self.random.u32(..odds) == 0);
        let how = LoadOptions {
            keep_options,
            allow_narrowing,
            restart_schedule,
            ..LoadOptions::default()
        };
        let only_in = |a: &Model, b: &Model| {
            a.tensors
                .keys()
                .filter(|name| !b.tensors.contains_key(*name))
                .cloned()
                .collect::<Vec<_>>()
        };
        let (missing, extra) = (only_in(&self.model, &saved), only_in(&saved, &self.model));
        let checkpoint = Checkpoint::from_bytes(&bytes).unwrap();
        if strictly {
            self.optimizer.load_from(&checkpoint, how)?;
            assert!(missing.is_empty() && extra.is_empty());
        } else {
            let mut unmatched = self.optimizer.load_matching(&checkpoint, how)?;
            unmatched.missing.sort();
            unmatched.extra.sort();
            assert_eq!((unmatched.missing, unmatched.extra), (missing, extra));
        }

        let (model, own) = (&mut self.model, self.optimizer.description());
        assert!(!model.swapped);
        model.progress = Progress {
            in_schedule: if restart_schedule { 0 } else { saved.progress.in_schedule },
            ..saved.progress
        };
        if !keep_options {
            let ema_decay =
                model.options.ema_decay.map(|decay| saved.options.ema_decay.unwrap_or(decay));
            model.options =
                StepOptions { ema_decay, lr_scale: saved.options.lr_scale, ..model.options };
        }
        for (name, was) in &saved.tensors {
            let Some(mut member) = model.tensors.remove(name) else { continue };
            let (id, stored) =
                (own.find(name).unwrap(), own.group(member.tensor.group).unwrap().precision);
            if !keep_options {
                member.settings = was.settings.clone();
                model.group_mut(member.tensor.group).as_mut().unwrap().rule =
                    saved.group_of(was).rule;
            }
            if model.options.zero_grads && member.tensor.storage == Storage::Owned {
                member.grads.fill(0.0);
            }
            let format = if stored.master_weights { Format::F32 } else { stored.params };
            member.weights = was.weights.iter().map(|&weight| round(format, weight)).collect();
            let has_average = model.options.ema_decay.is_some();
            member.average =
                was.average.iter().map(|average| average.filter(|_| has_average)).collect();
            member.state = was.state.as_ref().map(|state| {
                let got = self.optimizer.read_state(id).unwrap();
                assert_state_near(&got, state, stored.state, name);
                assert!(allow_narrowing || got == *state, "{name} lost digits of its state");
                got
            });
            assert!(
                allow_narrowing || (member.weights == was.weights && member.average == was.average),
                "{name} lost digits"
            );
            model.tensors.insert(name.clone(), member);
        }
        Ok(())
    }
}
