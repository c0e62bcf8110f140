//! Turns a file's bytes into a [`Case`], and refuses what could not be run.

use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::case::Case;
use super::file::{File, Keyed, Options, Step};
use crate::error::{Error, Result};
use crate::limits;
use crate::limits::{MAX_CASE_BYTES, MAX_CASE_STEPS, MAX_CASE_WORK};
use crate::model::description::Description;
use crate::model::group::{Group, GroupId};
use crate::model::tensor::Tensor;
use crate::rules::table::Rule;

/// What handling a tensor in a step costs, in elements.
const TENSOR_WORK: u64 = 1024;

fn unusable(problem: impl ToString) -> Error {
    Error::InvalidCase(problem.to_string())
}

fn not_parsed(error: serde_json::Error) -> Error {
    // Python's `json` writes a bare NaN or Infinity.
    let hint =
        r#"; a case is strict JSON, in which non-finite gradients are "inf", "-inf" or "nan""#;
    unusable(format!("{error}{}", if error.is_syntax() { hint } else { "" }))
}

/// Says which step an error in the case belongs to. The device's errors stay as they are.
pub(super) fn in_step(index: usize, error: Error) -> Error {
    match error {
        Error::InvalidCase(problem) => unusable(format!("steps[{index}]: {problem}")),
        Error::InvalidOption { .. } | Error::InvalidTensor { .. } | Error::WrongLength { .. } => {
            unusable(format!("steps[{index}]: {error}"))
        }
        other => other,
    }
}

/// `base` with `options` on top. Naming another rule starts from that rule's defaults.
pub(super) fn rule(base: Option<Rule>, options: &Options, owner: &str) -> Result<Rule> {
    let start = match options.get("rule") {
        Some(name) => name
            .as_str()
            .and_then(Rule::named)
            .map(|named| base.filter(|base| base.name() == named.name()).unwrap_or(named)),
        None => base,
    };
    let mut rule = start.ok_or_else(|| {
        let names: Vec<_> = Rule::all().iter().map(Rule::name).collect();
        let given = options.get("rule").map_or("missing".into(), ToString::to_string);
        let keys: Vec<_> = options.keys().collect();
        unusable(format!(
            "{owner} (with keys {keys:?}): `rule` is {given}, but must be one of {names:?}"
        ))
    })?;
    let mut fields = serde_json::to_value(rule).map_err(unusable)?;
    // One at a time, so that an error can name its key.
    for (key, value) in options.iter().filter(|(key, _)| *key != "rule") {
        fields[key] = value.clone();
        rule = Rule::deserialize(&fields)
            .map_err(|error| unusable(format!("{owner}, key {key:?}: {error}")))?;
    }
    Ok(rule)
}

fn describe(file: &File) -> Result<Description> {
    let base = rule(None, &file.optimizer, "`optimizer`")?;
    let group = |rule| Group::new(rule).precision(file.precision);
    let mut description = Description::new(group(base));
    description.options = file.step_options();
    for given in &file.tensors {
        let owner = || format!("the options of tensor {:?}", given.name);
        let group = match given.options.is_empty() {
            true => GroupId::default(),
            false => description.add_group(group(rule(Some(base), &given.options, &owner())?)),
        };
        let shape = given.shape.clone().unwrap_or_else(|| vec![given.values.len()]);
        let tensor = Tensor::new(&given.name, shape).group(group);
        tensor.check_len("values for its shape", tensor.elements(), given.values.len() as u64)?;
        description.add_tensor(tensor);
    }
    description.check()?;
    Ok(description)
}

/// Checks what refers to tensors by name.
struct Names<'a> {
    description: &'a Description,
    tensors: FxHashMap<&'a str, &'a Tensor>,
}

impl Names<'_> {
    fn find(&self, key: &str, name: &str) -> Result<&Tensor> {
        let missing = || unusable(format!("{key} names {name:?}, which is not in `tensors`"));
        self.tensors.get(name).copied().ok_or_else(missing)
    }

    fn check_arrays<T>(
        &self,
        key: &str,
        arrays: &Keyed<Vec<T>>,
        what: &'static str,
        len: fn(&Tensor) -> u64,
    ) -> Result<()> {
        arrays.iter().try_for_each(|(name, values)| {
            let tensor = self.find(key, name)?;
            tensor.check_len(what, len(tensor), values.len() as u64)
        })
    }

    fn check_step(&self, step: &Step) -> Result<()> {
        self.check_arrays("`grads`", &step.grads, "gradients", Tensor::elements)?;
        self.check_arrays("`visible`", &step.visible, "flags in `visible`", Tensor::rows)?;
        self.check_arrays("`column_rates`", &step.column_rates, "column rates", Tensor::row_len)?;
        for (name, flags) in step.visible.iter() {
            if let Some(flag) = flags.iter().find(|&&flag| flag > 1) {
                let problem = format!("`visible` holds {flag}, but takes 0 or 1 for each row");
                return Err(self.find("`visible`", name)?.invalid(problem));
            }
        }
        Ok(())
    }

    fn check_expectations(&self, file: &File) -> Result<()> {
        let elements = Tensor::elements;
        self.check_arrays("`expect`", &file.expect, "values in `expect`", elements)?;
        let averages = &file.expect_average;
        self.check_arrays("`expect_average`", averages, "values in `expect_average`", elements)?;
        if !averages.is_empty() && file.step_options().ema_decay.is_none() {
            return Err(unusable("`expect_average` needs `ema_decay`"));
        }
        if file.expect_report.grad_norm.is_some() && !file.step_options().measures() {
            return Err(unusable(
                "`grad_norm` in `expect_report` needs `max_grad_norm`, `loss_scale` or `skip_non_finite`",
            ));
        }
        for (name, arrays) in file.expect_state.iter() {
            let tensor = self.find("`expect_state`", name)?;
            let shapes = self.description.group_of(tensor).rule.state_shapes(&tensor.shape);
            for (array, values) in arrays.iter() {
                let Some((_, shape)) = shapes.iter().find(|(kept, _)| kept == array) else {
                    let kept: Vec<_> = shapes.iter().map(|(kept, _)| kept).collect();
                    let problem = format!("`expect_state` names {array:?}, but it keeps {kept:?}");
                    return Err(tensor.invalid(problem));
                };
                let len = shape.iter().map(|&size| size as u64).fold(1, u64::saturating_mul);
                tensor.check_len("values in `expect_state`", len, values.len() as u64)?;
            }
        }
        if [file.tolerance.rel, file.tolerance.abs].into_iter().flatten().any(|x| x < 0.0) {
            return Err(unusable("`tolerance` cannot be negative"));
        }
        Ok(())
    }
}

impl Case {
    /// Reads a case from UTF-8 JSON, with or without a byte order mark. One past the
    /// [limits](crate::limits::MAX_CASE_BYTES) is refused. The values that steps give to options
    /// are checked when those steps run.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        limits::check(bytes.len() as u64, MAX_CASE_BYTES, || "the case's size in bytes".into())?;
        let text = std::str::from_utf8(bytes).map_err(|error| {
            unusable(format!(
                "{error}; save the file as UTF-8, not as UTF-16 or in a Windows code page"
            ))
        })?;
        let file = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(not_parsed)?;
        let case = Self { description: describe(&file)?, file };
        case.check_size()?;

        let Self { file, description } = &case;
        let tensors = description.tensors.iter().map(|tensor| (&*tensor.name, tensor)).collect();
        let names = Names { description, tensors };
        for (index, step) in file.steps.iter().enumerate() {
            names.check_step(step).map_err(|error| in_step(index, error))?;
        }
        names.check_expectations(file)?;
        Ok(case)
    }

    fn check_size(&self) -> Result<()> {
        // A step that is repeated zero times is still set up.
        let steps = self.steps().max(self.file.steps.len() as u64);
        limits::check(steps, MAX_CASE_STEPS, || format!("a case of {steps} steps"))?;
        let (elements, tensors) = (self.description.elements(), self.file.tensors.len() as u64);
        let work = steps * (elements + TENSOR_WORK * tensors);
        limits::check(work, MAX_CASE_WORK, || {
            format!(
                "the case's work, {steps} steps × ({elements} elements + {TENSOR_WORK} × {tensors} tensors),"
            )
        })
    }
}
