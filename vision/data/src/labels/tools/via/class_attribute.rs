//! VIA has no classes. People add an attribute for them, under any name, or none if there is one class.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::file::{Project, Record, Region};
use crate::labels::Problem;
use crate::labels::folder::only;
use crate::labels::listing::ONLY_CLASS;
use crate::labels::scalar::{Id, Scalar};
use crate::labels::tools::shapes::{Class, class_named};
use crate::{Error, Result};

/// The likeliest come first.
const NAMES: [&str; 6] = ["class", "label", "category", "type", "object", "name"];
/// What VIA's example projects give a region until it is told otherwise.
const UNSET: [&str; 2] = ["unknown", "not_defined"];
/// Attributes that say something else of an object.
const OTHER_WORDS: [&str; 9] =
    ["id", "quality", "note", "comment", "description", "occluded", "truncated", "difficult", "score"];

pub(super) struct ClassAttribute<'a> {
    name: Option<&'a str>,
    /// A project's description of each choice.
    options: &'a Value,
}

impl<'a> ClassAttribute<'a> {
    pub(super) fn choose(project: &'a Project, path: &Path, problems: &mut Vec<Problem>) -> Result<Self> {
        let regions = || project.records.iter().flat_map(Record::regions);
        let mut uses = BTreeMap::<&str, usize>::new();
        for (name, value) in regions().flat_map(|region| region.region_attributes.iter().flatten()) {
            if choices(value).iter().any(|choice| !UNSET.contains(&choice.as_str())) {
                *uses.entry(name).or_default() += 1;
            }
        }
        let count = regions().count();
        let is_other = |name: &str| has_word(name, &OTHER_WORDS) && !has_word(name, &NAMES[..3]);
        let candidates: Vec<_> = uses.keys().copied().filter(|name| !is_other(name)).collect();
        let such = |test: &dyn Fn(&str) -> bool| only(candidates.iter().copied().filter(|name| test(name)));
        let named = |word: &&str| {
            let is_usual = |name: &str| uses[name] * 2 >= count;
            such(&|name| is_usual(name) && name.trim().eq_ignore_ascii_case(word))
                .or_else(|| such(&|name| is_usual(name) && has_word(name, &[word])))
        };
        let is_choice = |name: &str| matches!(project.attributes[name]["type"].as_str(), Some("dropdown" | "radio"));
        let name = NAMES.iter().find_map(named).or_else(|| such(&|_| true)).or_else(|| such(&is_choice));
        let listed = || format!("its regions have the attributes {:?}", Vec::from_iter(uses.keys().take(10)));
        let advice = "name the one that holds the class `class`";
        match name {
            None if !candidates.is_empty() => {
                return Err(Error::Annotations { path: path.into(), cause: format!("{}; {advice}", listed()) });
            }
            None if !uses.is_empty() => {
                problems.push(Problem::warning(path.display(), listed(), "all are of one class, as none is `class`"));
            }
            Some(name) if uses.len() > 1 && !name.eq_ignore_ascii_case(NAMES[0]) => {
                let action = format!("{name:?} is the class, as none is `class`");
                problems.push(Problem::warning(path.display(), listed(), &action));
            }
            _ => {}
        }
        Ok(Self { name, options: &project.attributes[name.unwrap_or_default()]["options"] })
    }

    /// Its name is empty if the region has none.
    pub(super) fn class_of(&self, region: &Region) -> Result<Class, String> {
        let Some(name) = self.name else { return Ok(class_named(ONLY_CLASS)) };
        let value = region.region_attributes.as_ref().and_then(|attributes| attributes.get(name));
        match &value.map(choices).unwrap_or_default()[..] {
            [] => Ok(class_named("")),
            [choice] => {
                // A number is named by its description, and a word is only explained by it.
                let id = Id::from(Scalar::Text(choice.clone()));
                let description = self.options[choice].as_str().map(str::trim).filter(|text| !text.is_empty());
                let name = description.filter(|_| matches!(id, Id::Number(_))).unwrap_or(choice);
                Ok((id, name.into()))
            }
            several => Err(format!("its {name} is several at once: {several:?}")),
        }
    }
}

/// In the singular or the plural.
fn has_word(name: &str, words: &[&str]) -> bool {
    let is_among = |own: &str| words.iter().any(|word| matches!(own.strip_prefix(word), Some("" | "s" | "es")));
    name.to_lowercase().split(|c: char| !c.is_alphabetic()).any(is_among)
}

/// What was typed or picked, or the boxes that were ticked.
fn choices(value: &Value) -> Vec<String> {
    let mut choices: Vec<_> = match value {
        Value::String(text) => vec![text.trim().to_owned()],
        Value::Number(number) => vec![number.to_string()],
        Value::Object(boxes) => boxes.iter().filter(|(_, tick)| **tick == true).map(|(name, _)| name.clone()).collect(),
        _ => Vec::new(),
    };
    choices.retain(|choice| !choice.is_empty());
    choices
}
