//! What a run records of how it was started, and what a resume may change of it.

use std::{
    cmp::Ordering,
    path::{self, Path, PathBuf},
};

use ebbtide::{
    Error, Result,
    vision::data::{Contrast, Dataset},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{cannot_resume, recipe::Recipe, sets::Sets};
use crate::{data::DataArgs, memory::MemoryArgs, output::note};

/// The others decide what the saved weights, state and position in the data mean. What the data flags change is held
/// to the run's list of photos.
const CHANGEABLE: &str = "dtype checkpoint steps patience lr save_every eval_every max_detections budget host_limit \
                          micro_batch images valid crowds_as_objects masks_as_classes";

#[derive(Serialize, Deserialize)]
pub struct Settings {
    ebbtide_version: String,
    /// For the reader alone: the data may move between a save and a resume.
    data: String,
    pub train_photos: usize,
    pub valid_photos: usize,
    pub classes: Vec<String>,
    #[serde(default)]
    pub contrast: Contrast,
    pub recipe: Recipe,
    /// Rank 0's.
    #[serde(default)]
    pub memory: MemoryArgs,
    /// `None` in a folder from before these and `memory` were recorded.
    data_flags: Option<DataFlags>,
}

#[derive(Serialize, Deserialize)]
struct DataFlags {
    images: Option<String>,
    valid: Option<String>,
    crowds_as_objects: bool,
    masks_as_classes: bool,
    literal_labels: bool,
}

impl DataFlags {
    fn new(data: &DataArgs) -> Self {
        // A resume may start in another folder.
        let whole = |path: &Path| path::absolute(path).unwrap_or_else(|_| path.into()).display().to_string();
        Self {
            images: data.images.as_deref().map(whole),
            valid: data.valid.as_deref().map(whole),
            crowds_as_objects: data.crowds_as_objects,
            masks_as_classes: data.masks_as_classes,
            literal_labels: data.literal_labels,
        }
    }
}

impl Settings {
    pub fn new(recipe: Recipe, memory: MemoryArgs, data: &DataArgs, sets: &Sets) -> Self {
        Self {
            ebbtide_version: env!("CARGO_PKG_VERSION").into(),
            data: data.data.display().to_string(),
            train_photos: sets.train.len(),
            valid_photos: sets.valid.len(),
            classes: sets.train.classes().to_vec(),
            contrast: sets.train.contrast(),
            recipe,
            memory,
            data_flags: Some(DataFlags::new(data)),
        }
    }

    /// The data flags that were given, over this run's.
    pub fn resumed_data(&self, given: &DataArgs) -> Result<DataArgs> {
        let mut data = given.clone();
        let Some(earlier) = &self.data_flags else {
            note!(
                "warning: this run has not recorded its --budget, --micro-batch, --images, --valid and \
                 --crowds-as-objects. It needs those that it had once more, and keeps them from then on. \
                 It also reads its labels as it always has, so `ebbtide check` may count other objects"
            );
            data.literal_labels = true;
            return Ok(data);
        };
        let paths = [("images", &mut data.images, &earlier.images), ("valid", &mut data.valid, &earlier.valid)];
        for (flag, path, kept) in paths {
            if let Some(kept) = kept.as_ref().filter(|_| path.is_none()).map(PathBuf::from) {
                if !kept.exists() {
                    return Err(Error::file(kept, format!("the run's --{flag} is gone: give its new place")));
                }
                *path = Some(kept);
            }
        }
        data.crowds_as_objects |= earlier.crowds_as_objects;
        data.masks_as_classes |= earlier.masks_as_classes;
        data.literal_labels = earlier.literal_labels;
        compare(&DataFlags::new(&data), earlier).map(|()| data)
    }

    pub fn check_classes(&self, classes: &[String]) -> Result<()> {
        if self.classes != classes {
            return Err(cannot_resume(format!("the run has the classes {:?}, and the data {classes:?}", self.classes)));
        }
        Ok(())
    }

    /// Refuses what would make another run of it, and says what else has changed.
    pub fn check_continues(&self, earlier: &Self) -> Result<()> {
        let [now, then] = [self, earlier].map(|run| run.train_photos);
        if now != then {
            return Err(cannot_resume(format!("the run has {then} training photos, and the data {now}")));
        }
        // Only a run without a list of its photos gets here with another number. It may have validated on copies of
        // training photos, which are left out now.
        let [now, then] = [self, earlier].map(|run| run.valid_photos);
        let counts = format!("the run has {then} validation photos, and the data {now}");
        match now.cmp(&then) {
            Ordering::Greater => return Err(cannot_resume(counts)),
            Ordering::Less => note!("warning: {counts}"),
            Ordering::Equal => {}
        }
        compare(&self.recipe, &earlier.recipe)?;
        compare(&self.memory, &earlier.memory)
    }
}

/// Of two structs whose fields have their flags' names.
fn compare<T: Serialize>(now: &T, then: &T) -> Result<()> {
    let [now, then] = [now, then].map(|flags| json!(flags));
    for (key, new) in now.as_object().into_iter().flatten().filter(|&(key, new)| *new != then[key]) {
        let (flag, old, new) = (key.replace('_', "-"), shown(&then[key]), shown(new));
        if !CHANGEABLE.split(' ').any(|changeable| changeable == key) {
            return Err(cannot_resume(format!("the run's --{flag} is {old}, not {new}")));
        }
        note!("--{flag} changes from {old} to {new}");
    }
    Ok(())
}

fn shown(value: &Value) -> String {
    match value {
        Value::Null => "unset".into(),
        Value::Bool(is_on) => if *is_on { "on" } else { "off" }.into(),
        // A recipe's fractions are `f32`, which JSON has widened.
        Value::Number(number) if number.is_f64() => (number.as_f64().unwrap_or_default() as f32).to_string(),
        Value::Array(values) => values.iter().map(shown).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}
