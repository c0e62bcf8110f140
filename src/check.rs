//! Range checks for options.

use crate::error::Error;

/// The largest rate, decay or factor. Products of a few of them stay far inside `f32`.
pub(crate) const MAX_FACTOR: f64 = 1e6;

pub(crate) struct Problem {
    option: &'static str,
    problem: String,
}

pub(crate) type Checked<T = ()> = Result<T, Problem>;

impl Problem {
    /// `owner` says whose option it is.
    pub fn of(self, owner: impl Into<String>) -> Error {
        Error::InvalidOption { owner: owner.into(), option: self.option, problem: self.problem }
    }
}

pub(crate) fn that(option: &'static str, holds: bool, problem: impl ToString) -> Checked {
    if holds { Ok(()) } else { Err(Problem { option, problem: problem.to_string() }) }
}

pub(crate) fn between(option: &'static str, value: f64, low: f64, high: f64) -> Checked {
    let holds = (low..=high).contains(&value);
    that(option, holds, format_args!("is {value:?}, but must be from {low:?} to {high:?}"))
}

pub(crate) fn factor(option: &'static str, value: f64) -> Checked {
    between(option, value, 0.0, MAX_FACTOR)
}

pub(crate) fn beta(option: &'static str, value: f64) -> Checked {
    let holds = (0.0..1.0).contains(&value);
    that(option, holds, format_args!("is {value:?}, but must be at least 0 and below 1"))
}

pub(crate) fn betas((beta1, beta2): (f64, f64)) -> Checked {
    beta("betas[0]", beta1)?;
    beta("betas[1]", beta2)
}
