//! What measuring the gradients gives. Twin: `shaders/totals.wgsl`.

/// Sums over all gradients, as they are stored.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub squares: f64,
    pub non_finite: u64,
}

impl std::iter::Sum for Totals {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            squares: sum.squares + part.squares,
            non_finite: sum.non_finite + part.non_finite,
        })
    }
}
