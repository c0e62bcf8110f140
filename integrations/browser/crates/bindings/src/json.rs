//! Reads and writes the core's serde forms.

use serde::Serialize;
use serde::de::DeserializeOwned;
use wasm_bindgen::prelude::*;

use crate::Result;

/// An error starts with `owner`, and names the option.
pub fn parse<T: DeserializeOwned>(owner: &str, text: &str) -> Result<T> {
    serde_json::from_slice(text.as_bytes()).map_err(|error| invalid(owner, text, &error))
}

fn invalid(owner: &str, text: &str, error: &serde_json::Error) -> JsError {
    // The user wrote an object, so a place in its JSON would mean nothing to them.
    let place = format!(" at line {} column {}", error.line(), error.column());
    let message = error.to_string();
    let problem = message.strip_suffix(&place).unwrap_or(&message);
    match key_before(text, error.column()).filter(|_| problem.starts_with("invalid")) {
        Some(key) => JsError::new(&format!("{owner}: `{key}` has an {problem}")),
        None => JsError::new(&format!("{owner}: {problem}")),
    }
}

/// The key of the value that serde was reading at byte `end`. Tracking it while reading would
/// compile every reader a second time.
fn key_before(text: &str, end: usize) -> Option<&str> {
    let (before, _) = text.get(..end)?.rsplit_once("\":")?;
    Some(before.rsplit_once('"')?.1)
}

pub fn write(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(value)?)
}

/// For values that JSON cannot hold, such as an infinite norm.
pub fn to_js(value: &impl Serialize) -> Result<JsValue> {
    Ok(value.serialize(&serde_wasm_bindgen::Serializer::json_compatible())?)
}
