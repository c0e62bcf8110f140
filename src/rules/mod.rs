//! The update rules. Each is one file, with its options, its state and its maths on any number
//! type. Each has a twin of the same name in `shaders/rules`.

pub(crate) mod adagrad;
pub(crate) mod adam;
pub(crate) mod declaration;
pub(crate) mod lion;
pub(crate) mod momentum;
pub(crate) mod nadam;
pub(crate) mod rmsprop;
pub(crate) mod sgd;
pub(crate) mod table;
#[cfg(test)]
mod tests;
