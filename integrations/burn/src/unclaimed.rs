//! The tensors of a loaded checkpoint, until parameters claim them.
//!
//! A checkpoint names a tensor by its parameter's path, so that it also suits a module whose ids are
//! new. Where several parameters have one path, as in modules that take turns, the id follows an `@`.

use burn::module::{ParamGroup, ParamId};
use fusestep::{Checkpoint, TensorId};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Error;
use crate::parameters::{Parameter, Survey};

/// The name of a parameter that shares its path with others.
pub(crate) fn name_with_id(Parameter { path, id, .. }: &Parameter) -> String {
    format!("{path}@{}", id.val())
}

/// The path and the id in a name. Version 1 checkpoints number equal paths after a `#` instead.
fn parse_name(name: &str) -> (&str, Option<ParamId>) {
    let numbered = |mark| {
        name.rsplit_once(mark).and_then(|(path, number)| Some((path, number.parse::<u64>().ok()?)))
    };
    match (numbered('@'), numbered('#')) {
        (Some((path, id)), _) => (path, Some(id.into())),
        (_, Some((path, _))) => (path, None),
        _ => (name, None),
    }
}

#[derive(Clone)]
pub(crate) struct Saved {
    pub tensor: TensorId,
    pub has_average: bool,
    shape: Vec<usize>,
    owner: Option<ParamId>,
}

/// By path, in the checkpoint's order.
#[derive(Clone, Default)]
pub(crate) struct Unclaimed(FxHashMap<String, Vec<Saved>>);

impl Unclaimed {
    pub fn new(checkpoint: &Checkpoint) -> Self {
        let mut by_path = FxHashMap::<_, Vec<_>>::default();
        let ids = checkpoint.description().tensors().map(|(id, _)| id);
        for (id, (tensor, saved)) in ids.zip(checkpoint.tensors()) {
            let (path, owner) = parse_name(&tensor.name);
            let (has_average, shape) = (saved.has_average(), tensor.shape.clone());
            by_path.entry(path.to_owned()).or_default().push(Saved {
                tensor: id,
                has_average,
                shape,
                owner,
            });
        }
        Self(by_path)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, path: &str) -> bool {
        self.0.contains_key(path)
    }

    /// Where the tensor that was saved for `parameter` is among those of its path. It may have
    /// another shape.
    fn find(&self, parameter: &Parameter) -> Result<Option<usize>, Error> {
        let Some(rivals) = self.0.get(&parameter.path) else { return Ok(None) };
        let own = rivals.iter().position(|saved| saved.owner == Some(parameter.id));
        let mut fitting =
            (0..rivals.len()).filter(|&at| rivals[at].shape == parameter.shape.as_slice());
        match (own, fitting.next(), fitting.next()) {
            (Some(own), ..) => Ok(Some(own)),
            (None, Some(first), Some(_)) if rivals[first].owner.is_some() => {
                Err(Error::Ambiguous { path: parameter.path.clone() })
            }
            (None, first, _) => Ok(first.or(Some(0))),
        }
    }

    fn take(&mut self, path: &str, index: usize) -> Saved {
        let rivals = self.0.get_mut(path).expect("the path has just been found");
        let saved = rivals.remove(index);
        if rivals.is_empty() {
            self.0.remove(path);
        }
        saved
    }

    /// Takes out the tensor that was saved for `parameter`.
    pub fn claim(&mut self, parameter: &Parameter) -> Result<Option<Saved>, Error> {
        Ok(self.find(parameter)?.map(|index| self.take(&parameter.path, index)))
    }

    /// The same for a frozen parameter, which needs no state and so leaves any that is in doubt.
    pub fn claim_if(
        &mut self,
        parameter: &Parameter,
        fits: impl Fn(TensorId) -> bool,
    ) -> Option<TensorId> {
        let index = self.find(parameter).ok()??;
        fits(self.0[&parameter.path][index].tensor)
            .then(|| self.take(&parameter.path, index).tensor)
    }

    /// The tensors that `group` matches.
    pub fn matching(&self, group: &ParamGroup) -> Vec<TensorId> {
        let all =
            self.0.iter().flat_map(|(path, rivals)| rivals.iter().map(move |saved| (path, saved)));
        all.filter(|(path, saved)| group.matches(&saved.owner.unwrap_or(0.into()), Some(path)))
            .map(|(_, saved)| saved.tensor)
            .collect()
    }

    pub fn remove(&mut self, tensors: &FxHashSet<TensorId>) {
        self.0.retain(|_, rivals| {
            rivals.retain(|saved| !tensors.contains(&saved.tensor));
            !rivals.is_empty()
        });
    }

    /// A parameter that was renamed since the save would start afresh beside its own saved state.
    pub fn check_not_renamed(&self, survey: &Survey, added: &[&Parameter]) -> Result<(), Error> {
        let frozen: FxHashSet<_> = survey.frozen.values().collect();
        let orphans: FxHashMap<&[usize], _> = (self.0.iter())
            .filter(|(path, _)| !frozen.contains(path))
            .flat_map(|(path, rivals)| rivals.iter().map(move |saved| (&saved.shape[..], path)))
            .collect();
        for Parameter { path, shape, .. } in added {
            if let Some(&saved) = orphans.get(shape.as_slice()) {
                return Err(Error::MaybeRenamed { path: path.clone(), saved: saved.clone() });
            }
        }
        Ok(())
    }
}
