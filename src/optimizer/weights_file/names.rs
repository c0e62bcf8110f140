//! Matches an optimizer's tensors to a file's by name, and explains the usual ways that fails.

use rustc_hash::{FxHashMap, FxHashSet};

use super::file::{StoredTensor, WeightsFile};
use crate::limits;
use crate::model::description::Description;
use crate::model::tensor::{Tensor, TensorId};

/// The most names that a message lists.
const LISTED: usize = 5;

/// A tensor of the optimizer, and the file's of the same name.
pub(super) struct Pair<'a> {
    pub id: TensorId,
    pub tensor: &'a Tensor,
    pub stored: &'a StoredTensor,
}

pub(super) struct Matching<'a> {
    /// In the optimizer's order.
    pub pairs: Vec<Pair<'a>>,
    /// The optimizer's tensors that the file lacks.
    pub missing: Vec<&'a str>,
    /// The file's tensors that the optimizer lacks.
    pub extra: Vec<&'a StoredTensor>,
}

impl<'a> Matching<'a> {
    pub fn new(description: &'a Description, file: &'a WeightsFile) -> Self {
        let (mut pairs, mut missing) = (Vec::new(), Vec::new());
        for (id, tensor) in description.tensors() {
            match file.find(&tensor.name) {
                Some(stored) => pairs.push(Pair { id, tensor, stored }),
                None => missing.push(&tensor.name[..]),
            }
        }
        let paired: FxHashSet<_> = pairs.iter().map(|pair| pair.stored.name()).collect();
        let extra = file.tensors().iter().filter(|stored| !paired.contains(stored.name()));
        Self { extra: extra.collect(), pairs, missing }
    }

    /// Advice for when a prefix would match more names than match now, as between a bare model and
    /// the same with a head.
    pub fn prefix_advice(&self) -> Option<String> {
        let extra: Vec<_> = self.extra.iter().map(|stored| stored.name()).collect();
        let ways = [("lack", &self.missing, &extra), ("have", &extra, &self.missing)];
        ways.into_iter().find_map(|(difference, long_names, short_names)| {
            let (prefix, matches) = best_prefix(long_names, short_names)?;
            (matches > self.pairs.len()).then(|| {
                format!("the file's names {difference} the prefix {prefix:?}; match them with `WeightsFile::rename`")
            })
        })
    }
}

/// The prefix that turns the most of `short_names` into `long_names`, and how many those are.
fn best_prefix<'a>(long_names: &[&'a str], short_names: &[&str]) -> Option<(&'a str, usize)> {
    let short_names: FxHashSet<_> = short_names.iter().copied().collect();
    let mut matches = FxHashMap::<_, usize>::default();
    // A longer name is no tensor's, and would take time with the square of its length.
    for name in long_names.iter().filter(|name| name.len() as u64 <= limits::MAX_NAME_BYTES) {
        for (prefix, rest) in name.match_indices('.').map(|(dot, _)| name.split_at(dot + 1)) {
            if short_names.contains(rest) {
                *matches.entry(prefix).or_default() += 1;
            }
        }
    }
    matches.into_iter().max_by_key(|&(prefix, matches)| (matches, prefix))
}

/// The first few of `names`, for a message.
pub(super) fn list(names: &[&str]) -> String {
    let quoted: Vec<_> = names.iter().take(LISTED).map(|name| format!("{name:?}")).collect();
    match names.len() - quoted.len() {
        0 => quoted.join(", "),
        more => format!("{} and {more} more", quoted.join(", ")),
    }
}
