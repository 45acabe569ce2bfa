//! A Hugging Face `config.json`. A field that is absent or null has its default.

use std::path::Path;

use ebbtide_device::{Error, Result};
use ebbtide_nn::read_json;
use serde_json::{Map, Value};

/// Far past any real model, and small enough that no weight's size overflows.
pub(crate) const MAX_SIZE: usize = 1 << 24;

pub(crate) struct Fields(pub Map<String, Value>);

impl Fields {
    pub fn read<T>(path: &Path, parse: fn(&Self) -> Result<T, String>) -> Result<T> {
        read_json(path).and_then(|fields| parse(&Self(fields))).map_err(|cause| Error::file(path, cause))
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    pub fn size(&self, key: &str, default: usize) -> Result<usize, String> {
        let Some(value) = self.get(key) else { return Ok(default) };
        let count = value.as_u64().filter(|&count| (1..=MAX_SIZE as u64).contains(&count));
        Ok(count.ok_or_else(|| format!("`{key}` is {value}, and no count from 1 to {MAX_SIZE}"))? as usize)
    }

    pub fn number(&self, key: &str, default: f32) -> Result<f32, String> {
        let Some(value) = self.get(key) else { return Ok(default) };
        let number = value.as_f64().map(|number| number as f32).filter(|&number| number >= 0.0 && number.is_finite());
        number.ok_or_else(|| format!("`{key}` is {value}, and no number from 0 up"))
    }

    /// Refuses a setting that would change the arithmetic of `model`.
    pub fn expect(&self, model: &str, key: &str, supported: &[Value]) -> Result<(), String> {
        let Some(value) = self.get(key).filter(|value| !supported.contains(value)) else { return Ok(()) };
        let supported = Vec::from_iter(supported.iter().map(Value::to_string)).join(" and ");
        Err(format!("`{key}` is {value}, and {model} supports only {supported}"))
    }
}
