//! Works on the pieces of a file side by side.

use rayon::prelude::*;

/// The result of `work` for each item, in order. `work` also gets scratch memory, which some items
/// in a row share.
pub(crate) fn map<Scratch: Default, Item: Send, Output: Send>(
    items: impl Iterator<Item = Item>,
    work: impl Fn(&mut Scratch, Item) -> Output + Send + Sync,
) -> Vec<Output> {
    // WebAssembly has one thread, so rayon would only add to the download.
    if cfg!(target_family = "wasm") {
        let mut scratch = Scratch::default();
        return items.map(|item| work(&mut scratch, item)).collect();
    }
    items.collect::<Vec<_>>().into_par_iter().map_init(Scratch::default, work).collect()
}
