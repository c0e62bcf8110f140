//! Groups, tensors and descriptions as JSON.

use fusestep::{Description, Group, GroupId, Rule, StepOptions, Storage, Tensor, TensorId};
use serde::{Deserialize, Serialize};
use wasm_bindgen::prelude::*;

use crate::{Result, json};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenTensor {
    name: String,
    shape: Vec<usize>,
    #[serde(default)]
    group: usize,
    #[serde(default)]
    storage: Storage,
}

#[derive(Serialize)]
struct WrittenDescription {
    /// A removed group leaves a gap.
    groups: Vec<Option<Group>>,
    tensors: Vec<WrittenTensor>,
    options: StepOptions,
}

/// Every rule with its default options.
#[wasm_bindgen]
pub fn all_rules() -> Result<String> {
    json::write(&Rule::all())
}

/// Fails unless `rule` has the names and types of a rule's options.
#[wasm_bindgen]
pub fn check_rule_types(owner: &str, rule: &str) -> Result<()> {
    json::parse::<Rule>(owner, rule).map(drop)
}

/// A group that has been read, to be given to an optimizer.
#[wasm_bindgen]
pub struct ParsedGroup(pub(crate) Group);

#[wasm_bindgen]
impl ParsedGroup {
    #[wasm_bindgen(constructor)]
    pub fn new(owner: &str, rule: &str, precision: &str) -> Result<Self> {
        Ok(Self(Group {
            rule: json::parse(owner, rule)?,
            precision: json::parse(owner, precision)?,
        }))
    }
}

pub fn parse_options(text: &str) -> Result<StepOptions> {
    json::parse("step options", text)
}

pub fn parse_tensors(texts: &[String]) -> Result<Vec<Tensor>> {
    let parse = |(index, text): (usize, &String)| {
        let WrittenTensor { name, shape, group, storage } =
            json::parse(&format!("tensors[{index}]"), text)?;
        Ok(Tensor::new(name, shape).group(GroupId::from_number(group)).storage(storage))
    };
    texts.iter().enumerate().map(parse).collect()
}

pub fn write(description: &Description) -> Result<String> {
    let mut groups = Vec::new();
    for (id, group) in description.groups() {
        groups.resize(id.number(), None);
        groups.push(Some(*group));
    }
    let written = |(_, tensor): (_, &Tensor)| WrittenTensor {
        name: tensor.name.clone(),
        shape: tensor.shape.clone(),
        group: tensor.group.number(),
        storage: tensor.storage,
    };
    let tensors = description.tensors().map(written).collect();
    json::write(&WrittenDescription { groups, tensors, options: description.options })
}

pub fn find(description: &Description, name: &str) -> Result<TensorId> {
    description.find(name).ok_or_else(|| JsError::new(&format!("there is no tensor {name:?}")))
}

pub fn find_all(description: &Description, names: &[String]) -> Result<Vec<TensorId>> {
    names.iter().map(|name| find(description, name)).collect()
}

pub fn find_group(description: &Description, number: usize) -> Result<GroupId> {
    let id = GroupId::from_number(number);
    description.group(id).map_err(|_| JsError::new(&format!("there is no group {number}")))?;
    Ok(id)
}
