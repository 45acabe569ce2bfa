//! The YAML file that describes a set.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::path::Path;

use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_saphyr::options::DuplicateKeyPolicy;

use crate::labels::folder::Split;
use crate::labels::scalar::{Number, Scalar};
use crate::{Error, Result, file};

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_DEPTH: usize = 32;
/// Those that aliases repeat count too.
const MAX_NODES: usize = 250_000;

pub(in crate::labels) type Names = BTreeMap<usize, String>;

#[derive(Default)]
pub(in crate::labels) struct Description {
    pub(in crate::labels) path: Option<String>,
    /// The folders and the lists of each split's photos.
    pub(in crate::labels) splits: BTreeMap<Split, Vec<String>>,
    /// The lists under other keys, of a split that has a key of its own.
    pub(in crate::labels) unread_lists: Vec<String>,
    pub(in crate::labels) names: Option<Names>,
    /// The number of classes that it states.
    pub(in crate::labels) count: Option<usize>,
    has_keypoints: bool,
}

impl Description {
    pub(in crate::labels) fn read(path: &Path) -> Result<Self> {
        let refuse = |cause: String| Error::Annotations { path: path.into(), cause };
        let bytes = file::read(path, MAX_FILE_BYTES)?;
        let options = serde_saphyr::options! {
            budget: serde_saphyr::budget! { max_depth: MAX_DEPTH, max_nodes: MAX_NODES },
            // As PyYAML has it, through which the tools read the file.
            duplicate_keys: DuplicateKeyPolicy::PassThrough,
            strict_booleans: true,
            with_snippet: false,
        };
        let description: Self = serde_saphyr::from_str_with_options(&file::text(path, &bytes)?, options)
            .map_err(|cause| refuse(format!("not a YOLO data set's YAML file: {cause}")))?;
        match description.has_keypoints {
            true => {
                Err(refuse("it has a kpt_shape, so it is a pose set, whose lines hold keypoints, not outlines".into()))
            }
            false => Ok(description),
        }
    }
}

impl<'de> Deserialize<'de> for Description {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(DescriptionVisitor)
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a split is a folder, a list file, or several of those")]
enum Places {
    One(Scalar),
    Several(Vec<Scalar>),
}

struct DescriptionVisitor;

impl<'de> Visitor<'de> for DescriptionVisitor {
    type Value = Description;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the keys train, val and names")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Description, A::Error> {
        let (mut all, mut others) = (Description::default(), BTreeMap::<Split, Vec<String>>::new());
        while let Some(key) = map.next_key::<String>()? {
            let key = key.trim().to_lowercase();
            match (key.as_str(), Split::named(&key)) {
                ("path", _) => all.path = map.next_value()?,
                ("names", _) => all.names = map.next_value::<Option<WrittenNames>>()?.map(|names| names.0),
                ("nc", _) => all.count = map.next_value::<Option<Number>>()?.map(|count| count.0 as usize),
                ("kpt_shape", _) => all.has_keypoints = map.next_value::<Option<IgnoredAny>>()?.is_some(),
                (_, Some(split)) => {
                    let places = match map.next_value()? {
                        None => Vec::new(),
                        Some(Places::One(place)) => vec![place],
                        Some(Places::Several(places)) => places,
                    };
                    let places = places.iter().map(Scalar::to_string).filter(|place| !place.is_empty());
                    all.splits.insert(split, places.collect());
                }
                _ => {
                    let value: serde_json::Value = map.next_value()?;
                    // CVAT names each key after a subset.
                    if let Some(list) = value.as_str().filter(|text| text.ends_with(".txt")) {
                        others.entry(Split::of(Path::new(&key)).unwrap_or(Split::Train)).or_default().push(list.into());
                    }
                }
            }
        }
        all.splits.retain(|_, places| !places.is_empty());
        for (split, lists) in others {
            match all.splits.entry(split) {
                Entry::Vacant(place) => _ = place.insert(lists),
                Entry::Occupied(_) => all.unread_lists.extend(lists),
            }
        }
        Ok(all)
    }
}

struct WrittenNames(Names);

impl<'de> Deserialize<'de> for WrittenNames {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NamesVisitor).map(Self)
    }
}

struct NamesVisitor;

impl<'de> Visitor<'de> for NamesVisitor {
    type Value = Names;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("names as a list, or as a map from numbers")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Names, A::Error> {
        let names = std::iter::from_fn(|| list.next_element::<Option<String>>().transpose());
        names.enumerate().map(|(number, name)| Ok((number, name?.unwrap_or_default()))).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Names, A::Error> {
        let mut names = Names::new();
        while let Some((key, name)) = map.next_entry::<String, Option<String>>()? {
            let fault = |cause: &str| de::Error::custom(format!("the key {key:?} of names {cause}"));
            let number = key.trim().parse().map_err(|_| fault("is not a class's number"))?;
            if names.insert(number, name.unwrap_or_default()).is_some() {
                return Err(fault("comes twice"));
            }
        }
        Ok(names)
    }
}
