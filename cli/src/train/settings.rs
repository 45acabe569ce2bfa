//! What a run records of how it was started, and what a resume may change of it.

use std::path::Path;

use ebbtide::{Error, Result, vision::data::Dataset};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::recipe::Recipe;
use crate::output::note;

/// The others decide what the saved weights, state and position in the data mean.
const CHANGEABLE: [&str; 6] = ["dtype", "checkpoint", "steps", "lr", "save_every", "eval_every"];

#[derive(Serialize, Deserialize)]
pub struct Settings {
    ebbtide_version: String,
    /// For the reader alone: the data may move between a save and a resume.
    data: String,
    train_photos: usize,
    valid_photos: usize,
    pub classes: Vec<String>,
    pub recipe: Recipe,
}

impl Settings {
    pub fn new(recipe: Recipe, data: &Path, train: &dyn Dataset, valid: &dyn Dataset) -> Self {
        Self {
            ebbtide_version: env!("CARGO_PKG_VERSION").into(),
            data: data.display().to_string(),
            train_photos: train.len(),
            valid_photos: valid.len(),
            classes: train.classes().to_vec(),
            recipe,
        }
    }

    /// Refuses what would make another run of it, and says what else has changed.
    pub fn check_continues(&self, earlier: &Self) -> Result<()> {
        let refuse = |cause: String| {
            Err(Error::invalid(format!("cannot resume: {cause}. To go on from its model in a new run, use --weights")))
        };
        if self.classes != earlier.classes {
            return refuse(format!("the run has the classes {:?}, and the data {:?}", earlier.classes, self.classes));
        }
        let [now, then] =
            [self, earlier].map(|run| format!("{} training and {} validation", run.train_photos, run.valid_photos));
        if now != then {
            return refuse(format!("the run has {then} photos, and the data {now}"));
        }
        let [now, then] = [self, earlier].map(|run| json!(run.recipe));
        for (key, new) in now.as_object().into_iter().flatten().filter(|&(key, new)| *new != then[key]) {
            let (flag, old, new) = (key.replace('_', "-"), shown(&then[key]), shown(new));
            if !CHANGEABLE.contains(&key.as_str()) {
                return refuse(format!("the run's --{flag} is {old}, not {new}"));
            }
            note!("--{flag} changes from {old} to {new}");
        }
        Ok(())
    }
}

fn shown(value: &Value) -> String {
    match value {
        Value::Null => "unset".into(),
        // A recipe's fractions are `f32`, which JSON has widened.
        Value::Number(number) if number.is_f64() => (number.as_f64().unwrap_or_default() as f32).to_string(),
        Value::Array(values) => values.iter().map(shown).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}
