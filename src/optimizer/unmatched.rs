//! What a load by name could not match.

/// The tensors that only one side of a load has, by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Unmatched {
    /// Those that the file lacks. They stay as they were.
    pub missing: Vec<String>,
    /// Those that the optimizer lacks. They are passed over.
    pub extra: Vec<String>,
}
