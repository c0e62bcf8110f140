//! The calls between steps, each with what it does to the model.

use fusestep::*;

use super::model::*;
use super::{Subject, Trial, judged};
use crate::rows::Resize;
use crate::runs::{PRECISIONS, uniform};

/// A name always has the same rows. So an old id is valid again when its name comes back, and
/// checkpoints find their tensors.
const SHAPES: [&[usize]; 8] = [&[], &[0], &[3], &[37], &[9, 5], &[9, 32], &[70, 96], &[300, 640]];

impl<B: Subject> Trial<'_, B> {
    pub fn values(&mut self, len: u64) -> Vec<f32> {
        uniform(self.random.u64(..), len)
    }

    /// The formats in which the backend really keeps a group.
    pub fn stored(&self, id: GroupId) -> Precision {
        self.optimizer.description().group(id).unwrap().precision
    }

    /// Any tensor that the run has had. For one that is gone, this checks that `call` refuses it.
    fn any_tensor(
        &mut self,
        call: impl FnOnce(&mut Optimizer<B>, TensorId) -> Result<()>,
    ) -> Result<(TensorId, Member)> {
        let (name, id) = self
            .random
            .choice(&self.tensor_ids)
            .cloned()
            .ok_or(Error::UnknownId { kind: "tensor" })?;
        match self.model.tensors.get(&name) {
            Some(member) => Ok((id, member.clone())),
            None => Err(judged(call(&mut self.optimizer, id), false).unwrap_err()),
        }
    }

    fn any_group(&mut self) -> (GroupId, Option<Group>) {
        pick(&mut self.random, &self.model.groups)
    }

    fn keep(&mut self, member: Member) -> Result<()> {
        self.model.tensors.insert(member.tensor.name.clone(), member);
        Ok(())
    }

    fn has_whole_rows(&self, tensor: &Tensor) -> bool {
        let group = self.optimizer.description().group(tensor.group).unwrap();
        has_whole_rows(*group, tensor)
    }

    pub fn add_tensors(&mut self) -> Result<()> {
        let (mut tensors, mut is_valid) = (Vec::new(), !self.model.swapped);
        for _ in 0..self.random.usize(1..3) {
            let (number, (id, group)) = (self.random.usize(..14), self.any_group());
            let tensor = Tensor::new(format!("t{number}"), SHAPES[number % SHAPES.len()]);
            let tensor = tensor.group(id).storage(pick(&mut self.random, B::STORAGES));
            is_valid &= group.is_some() && !self.model.tensors.contains_key(&tensor.name);
            self.keep(Member::new(tensor.clone()))?;
            tensors.push(tensor);
        }
        let ids = judged(self.optimizer.add_tensors(tensors.clone()), is_valid)?;
        for (tensor, id) in tensors.into_iter().zip(ids) {
            B::lend(&mut self.optimizer, id);
            self.tensor_ids.push((tensor.name, id));
        }
        Ok(())
    }

    pub fn remove_tensors(&mut self) -> Result<()> {
        let (id, member) = self.any_tensor(|optimizer, id| optimizer.remove_tensors(&[id]))?;
        self.model.tensors.remove(&member.tensor.name);
        judged(self.optimizer.remove_tensors(&[id]), !self.model.swapped)
    }

    pub fn rename_tensors(&mut self) -> Result<()> {
        let (id, mut member) =
            self.any_tensor(|optimizer, id| optimizer.rename_tensors(&[(id, "new")]).map(drop))?;
        // This name is for tensors of the same rows.
        let number = member.tensor.name[1..].parse::<usize>().unwrap() ^ SHAPES.len();
        self.model.tensors.remove(&member.tensor.name);
        member.tensor.name = format!("t{number}");
        let is_free = !self.model.tensors.contains_key(&member.tensor.name);
        let ids = judged(self.optimizer.rename_tensors(&[(id, &member.tensor.name)]), is_free)?;
        self.tensor_ids.push((member.tensor.name.clone(), ids[0]));
        self.keep(member)
    }

    pub fn add_group(&mut self) -> Result<()> {
        let precision = pick(&mut self.random, &PRECISIONS);
        let group = any_group(&mut self.random, precision);
        self.model.groups.push((self.optimizer.add_group(group).unwrap(), Some(group)));
        Ok(())
    }

    pub fn remove_group(&mut self) -> Result<()> {
        let (id, group) = self.any_group();
        let is_empty = self.model.tensors.values().all(|member| member.tensor.group != id);
        *self.model.group_mut(id) = None;
        judged(
            self.optimizer.remove_group(id),
            group.is_some() && is_empty && id != GroupId::default(),
        )
    }

    pub fn replace_group(&mut self) -> Result<()> {
        let (id, Some(old)) = self.any_group() else { return self.remove_group() };
        let master_weights = old.precision.params != Format::F32 && self.random.bool();
        let new = any_group(&mut self.random, Precision { master_weights, ..old.precision });
        let members: Vec<_> = self
            .model
            .tensors
            .values()
            .filter(|member| member.tensor.group == id)
            .cloned()
            .collect();
        let outcome = self.optimizer.replace_group(id, new);
        let splits_blocks = members
            .iter()
            .any(|member| member.mask.is_some() && !has_whole_rows(new, &member.tensor));
        assert!(outcome.is_ok() != self.model.swapped || splits_blocks, "{outcome:?}");
        outcome?;

        *self.model.group_mut(id) = Some(new);
        let maths = |group: Group| {
            let is_pooled =
                group.rule.state_shapes(&[2, 2]).iter().any(|(_, shape)| shape == &[2, 1]);
            (group.rule.name().replace("adamw", "adam"), is_pooled)
        };
        let (before, after) = (old.rule.state_names(), new.rule.state_names());
        let continues = maths(old) == maths(new)
            && (before == after || before.iter().any(|name| after.contains(name)));
        for mut member in members {
            let (name, stored) = (&member.tensor.name, self.stored(id));
            if !stored.master_weights {
                member
                    .weights
                    .iter_mut()
                    .for_each(|weight| *weight = round(stored.params, *weight));
            }
            member.state = member.state.filter(|_| continues).map(|mut kept| {
                let mut expected =
                    State { step: kept.step, ..fresh_state(new.rule, &member.tensor.shape) };
                kept.arrays.retain(|array, _| expected.arrays.contains_key(array));
                expected.arrays.extend(kept.arrays);
                let got = self.optimizer.read_state(self.optimizer.find(name).unwrap()).unwrap();
                assert_state_near(&got, &expected, stored.state, name);
                got
            });
            self.keep(member)?;
        }
        Ok(())
    }

    pub fn set_rule(&mut self) -> Result<()> {
        let (id, group) = self.any_group();
        let lr = pick(&mut self.random, &[0.03125, 0.25, -1.0]);
        judged(self.optimizer.set_lr(id, lr), group.is_some() && lr > 0.0)?;
        *self.model.group_mut(id) =
            group.map(|group| Group { rule: group.rule.with_lr(lr), ..group });
        Ok(())
    }

    pub fn set_options(&mut self) -> Result<()> {
        let (options, random) = (&mut self.model.options, &mut self.random);
        let had_average = options.ema_decay.is_some();
        match random.u32(..8) {
            0 | 1 => options.ema_decay = pick(random, &[None, Some(0.5), Some(0.75)]),
            2 | 3 => options.statistics ^= true,
            4 => options.max_grad_norm = pick(random, &[None, Some(2.0)]),
            5 => options.max_grad_value = pick(random, &[None, Some(0.5)]),
            6 => options.zero_grads ^= true,
            _ => options.lr_scale = pick(random, &[1.0, 0.5, f64::NAN]),
        }
        let drops_average = had_average && options.ema_decay.is_none();
        for member in self.model.tensors.values_mut().filter(|_| drops_average) {
            member.average.fill(None);
        }
        let is_valid = options.lr_scale > 0.0 && !(drops_average && self.model.swapped);
        judged(self.optimizer.set_options(*options), is_valid)
    }

    pub fn restart_schedule(&mut self) -> Result<()> {
        self.model.progress.in_schedule = 0;
        judged(self.optimizer.restart_schedule(), true)
    }

    pub fn set_frozen(&mut self) -> Result<()> {
        let (id, mut member) = self.any_tensor(|optimizer, id| optimizer.set_frozen(id, true))?;
        member.settings.frozen ^= true;
        judged(self.optimizer.set_frozen(id, member.settings.frozen), true)?;
        self.keep(member)
    }

    pub fn set_lr_scale(&mut self) -> Result<()> {
        let (id, mut member) = self.any_tensor(|optimizer, id| optimizer.set_lr_scale(id, 1.0))?;
        member.settings.lr_scale = pick(&mut self.random, &[0.0, 0.5, 2.0, -1.0]);
        judged(
            self.optimizer.set_lr_scale(id, member.settings.lr_scale),
            member.settings.lr_scale >= 0.0,
        )?;
        self.keep(member)
    }

    pub fn set_column_rates(&mut self) -> Result<()> {
        let (id, mut member) =
            self.any_tensor(|optimizer, id| optimizer.set_column_rates(id, None))?;
        let rates = self.values(member.tensor.row_len()).iter().map(|value| value + 1.0).collect();
        member.settings.column_rates = self.random.bool().then_some(rates);
        judged(self.optimizer.set_column_rates(id, member.settings.column_rates.as_deref()), true)?;
        self.keep(member)
    }

    pub fn write_mask(&mut self) -> Result<()> {
        let (id, mut member) = self.any_tensor(|optimizer, id| optimizer.write_mask(id, None))?;
        let flags = (0..member.tensor.rows()).map(|_| self.random.u32(..2)).collect();
        (member.mask, member.needs_mask) = ((self.random.u32(..4) != 0).then_some(flags), false);
        let is_valid = member.mask.is_none() || self.has_whole_rows(&member.tensor);
        judged(self.optimizer.write_mask(id, member.mask.as_deref()), is_valid)?;
        self.keep(member)
    }

    pub fn write_weights(&mut self) -> Result<()> {
        let (id, mut member) = self.any_tensor(|optimizer, id| optimizer.write_weights(id, &[]))?;
        let (values, stored) =
            (self.values(member.tensor.elements()), self.stored(member.tensor.group));
        judged(self.optimizer.write_weights(id, &values), !self.model.swapped)?;
        let format = if stored.master_weights { Format::F32 } else { stored.params };
        member.weights = values.into_iter().map(|value| round(format, value)).collect();
        self.keep(member)
    }

    pub fn write_average(&mut self) -> Result<()> {
        let (id, mut member) = self.any_tensor(|optimizer, id| optimizer.write_average(id, &[]))?;
        let values: Vec<_> =
            self.values(member.tensor.elements()).iter().map(|value| value.max(0.0)).collect();
        let is_valid = !self.model.swapped && self.model.options.ema_decay.is_some();
        judged(self.optimizer.write_average(id, &values), is_valid)?;
        member.average = values.into_iter().map(Some).collect();
        self.keep(member)
    }

    pub fn write_state(&mut self) -> Result<()> {
        let (id, mut member) =
            self.any_tensor(|optimizer, id| optimizer.write_state(id, &State::default()))?;
        let mut state = State { step: self.random.u32(1..200), ..self.model.state_of(&member) };
        for (array, values) in &mut state.arrays {
            // Means are smaller than the roots of mean squares, as they are in training.
            let size = if array.ends_with("avg") && array != "square_avg" { 0.125 } else { 0.5 };
            *values = self
                .values(values.len() as u64)
                .iter()
                .map(|value| size * (1.0 + value / 2.0))
                .collect();
        }
        judged(self.optimizer.write_state(id, &state), true)?;
        let got = member.state.insert(self.optimizer.read_state(id)?);
        assert_state_near(got, &state, self.stored(member.tensor.group).state, &member.tensor.name);
        self.keep(member)
    }

    pub fn resize(&mut self) -> Result<()>
    where
        Optimizer<B>: Resize,
    {
        let (id, mut member) = self.any_tensor(|optimizer, id| optimizer.resize(&[id], &[0]))?;
        let (rows, row_len) = (member.tensor.rows() as u32, member.tensor.row_len() as usize);
        let count = pick(&mut self.random, &[rows, rows, rows / 4, rows + 5]);
        let origins: Vec<_> = (0..count)
            .map(|_| Some(self.random.u32(..=rows)).filter(|&row| row < rows).unwrap_or(FRESH_ROW))
            .collect();
        let is_valid = !self.model.swapped
            && !member.tensor.shape.is_empty()
            && self.has_whole_rows(&member.tensor);
        judged(self.optimizer.resize(&[id], &origins), is_valid)?;

        member.tensor.shape[0] = origins.len();
        member.weights = gather(&member.weights, &origins, row_len, 0.0);
        member.grads = gather(&member.grads, &origins, row_len, 0.0);
        member.average = gather(&member.average, &origins, row_len, None);
        member.needs_mask |= member.mask.take().is_some();
        let rule = self.model.group_of(&member).rule;
        let (fresh, shapes) = (fresh_state(rule, &[2]), rule.state_shapes(&member.tensor.shape));
        for (array, values) in member.state.iter_mut().flat_map(|state| &mut state.arrays) {
            // A running scalar has one value, whatever the shape.
            if let [start, _] = fresh.arrays[array][..] {
                let (_, shape) = shapes.iter().find(|(name, _)| name == array).unwrap();
                let row_len = shape[1..].iter().product();
                *values = gather(values, &origins, row_len, start);
            }
        }
        if member.tensor.storage != Storage::Owned {
            assert!(member.settings.frozen || self.optimizer.step().is_err());
            B::lend(&mut self.optimizer, id);
            self.optimizer.write_grads(id, &member.grads).unwrap();
        }
        if member.tensor.storage == Storage::Borrowed {
            self.optimizer.write_weights(id, &member.weights).unwrap();
        }
        self.keep(member)
    }

    pub fn swap_in_average(&mut self) -> Result<()> {
        self.model.swapped = true;
        judged(self.optimizer.swap_in_average(), self.model.options.ema_decay.is_some())
    }

    pub fn swap_back(&mut self) -> Result<()> {
        self.model.swapped = false;
        judged(self.optimizer.swap_back(), true)
    }
}

fn has_whole_rows(group: Group, tensor: &Tensor) -> bool {
    let has_blocks = group.precision.state == StateFormat::Int8
        && !matches!(group.rule.state_names()[..], [] | ["ax", ..]);
    group.rule.supports_rows() && (!has_blocks || tensor.row_len().is_multiple_of(32))
}

fn gather<T: Copy>(old: &[T], origins: &[u32], row_len: usize, fresh: T) -> Vec<T> {
    let row = |&origin: &u32| {
        old.chunks(row_len).nth(origin as usize).map_or(vec![fresh; row_len], <[T]>::to_vec)
    };
    origins.iter().flat_map(row).collect()
}
