//! The update rules. Each is one file, with its options, its state and its maths on any number
//! type. Each has a twin of the same name in `shaders/rules`.

pub(crate) mod adadelta;
pub(crate) mod adafactor;
pub(crate) mod adagrad;
pub(crate) mod adam;
pub(crate) mod adamax;
pub(crate) mod asgd;
pub(crate) mod declaration;
pub(crate) mod evaluation;
pub(crate) mod iteration;
pub(crate) mod lamb;
pub(crate) mod lion;
pub(crate) mod momentum;
pub(crate) mod muon;
pub(crate) mod nadam;
pub(crate) mod norms;
pub(crate) mod pool;
pub(crate) mod radam;
pub(crate) mod rmsprop;
pub(crate) mod rprop;
pub(crate) mod schedule_free;
pub(crate) mod sgd;
pub(crate) mod table;
#[cfg(test)]
mod tests;
