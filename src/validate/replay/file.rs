//! The keys of a case file, as `docs/cases.md` lists them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::marker::PhantomData;

use serde::Deserialize;
use serde::de::{self, DeserializeOwned, Deserializer, MapAccess, Unexpected, Visitor};
use serde_json::Value;

use super::tolerance::Tolerance;
use crate::model::options::{LossScale, StepOptions};
use crate::model::precision::Precision;
use crate::model::schedule::Schedule;

/// A rule's options, before it is known which rule they are for.
pub(super) type Options = Keyed<Value>;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `optimizer`, `tensors` and `steps`")]
pub(super) struct File {
    pub about: Option<String>,
    pub optimizer: Options,
    pub tensors: Vec<CaseTensor>,
    pub steps: Vec<Step>,
    loss_scale: Option<LossScale>,
    grad_scale: Option<f64>,
    max_grad_norm: Option<f64>,
    max_grad_value: Option<f64>,
    #[serde(default)]
    skip_non_finite: bool,
    #[serde(default)]
    zero_grads: bool,
    #[serde(default)]
    schedule: Schedule,
    ema_decay: Option<f64>,
    #[serde(default, deserialize_with = "any_case")]
    pub precision: Precision,
    #[serde(default)]
    seed: u32,
    #[serde(default)]
    pub expect: Keyed<Vec<f64>>,
    #[serde(default)]
    pub expect_state: Keyed<Keyed<Vec<f64>>>,
    #[serde(default)]
    pub expect_average: Keyed<Vec<f64>>,
    #[serde(default)]
    pub expect_report: ExpectedReport,
    #[serde(default)]
    pub tolerance: Tolerance,
}

impl File {
    pub fn step_options(&self) -> StepOptions {
        StepOptions {
            max_grad_norm: self.max_grad_norm,
            max_grad_value: self.max_grad_value,
            loss_scale: self.loss_scale,
            skip_non_finite: self.skip_non_finite,
            grad_scale: self.grad_scale.unwrap_or(1.0),
            zero_grads: self.zero_grads,
            schedule: self.schedule,
            ema_decay: self.ema_decay,
            seed: self.seed,
            ..StepOptions::default()
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a tensor: an object with `name` and `values`")]
pub(super) struct CaseTensor {
    pub name: String,
    pub values: Vec<f32>,
    pub shape: Option<Vec<usize>>,
    #[serde(default)]
    pub options: Options,
    #[serde(default)]
    pub frozen: bool,
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a step: an object with `grads`")]
pub(super) struct Step {
    pub grads: Keyed<Vec<Gradient>>,
    pub repeat: u64,
    pub lr_scale: f64,
    pub visible: Keyed<Vec<u32>>,
    pub column_rates: Keyed<Vec<f32>>,
    pub options: Options,
}

impl Default for Step {
    fn default() -> Self {
        Self {
            grads: Keyed::default(),
            repeat: 1,
            lr_scale: 1.0,
            visible: Keyed::default(),
            column_rates: Keyed::default(),
            options: Keyed::default(),
        }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ExpectedReport {
    pub applied_steps: Option<u32>,
    pub skipped_steps: Option<u32>,
    pub loss_scale: Option<f64>,
    pub grad_norm: Option<f64>,
}

/// Reads an object whose values are names, such as "BF16", in any letter case.
fn any_case<'de, D: Deserializer<'de>, T: DeserializeOwned>(input: D) -> Result<T, D::Error> {
    let lower = |(key, value)| match value {
        Value::String(name) => (key, name.to_lowercase().into()),
        other => (key, other),
    };
    let fields = Options::deserialize(input)?.0.into_iter().map(lower);
    serde_json::from_value(fields.collect()).map_err(de::Error::custom)
}

/// A number, or the name of one that JSON cannot hold.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub(super) struct Gradient(f32);

impl<'de> Deserialize<'de> for Gradient {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(GradientVisitor).map(Self)
    }
}

struct GradientVisitor;

impl Visitor<'_> for GradientVisitor {
    type Value = f32;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(r#"a number, "inf", "-inf" or "nan""#)
    }

    fn visit_f64<E>(self, value: f64) -> Result<f32, E> {
        Ok(value as f32)
    }

    fn visit_i64<E>(self, value: i64) -> Result<f32, E> {
        Ok(value as f32)
    }

    fn visit_u64<E>(self, value: u64) -> Result<f32, E> {
        Ok(value as f32)
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<f32, E> {
        match name.to_lowercase().as_str() {
            "inf" | "infinity" => Ok(f32::INFINITY),
            "-inf" | "-infinity" => Ok(f32::NEG_INFINITY),
            "nan" => Ok(f32::NAN),
            _ => Err(E::invalid_value(Unexpected::Str(name), &self)),
        }
    }
}

/// An object with keys of the file's choosing. A plain map would silently keep the last of two
/// equal keys.
#[derive(Debug)]
pub(super) struct Keyed<T>(BTreeMap<String, T>);

impl<T> Default for Keyed<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> std::ops::Deref for Keyed<T> {
    type Target = BTreeMap<String, T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Keyed<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(KeyedVisitor(PhantomData))
    }
}

struct KeyedVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for KeyedVisitor<T> {
    type Value = Keyed<T>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Keyed<T>, A::Error> {
        let mut map = BTreeMap::new();
        while let Some(key) = entries.next_key::<String>()? {
            match map.entry(key) {
                Entry::Vacant(slot) => slot.insert(entries.next_value()?),
                Entry::Occupied(slot) => {
                    return Err(de::Error::custom(format!("duplicate key {:?}", slot.key())));
                }
            };
        }
        Ok(Keyed(map))
    }
}
