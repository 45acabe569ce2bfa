//! VIA's files as they are written.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::marker::PhantomData;
use std::path::Path;

use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use crate::labels::folder::has_extension;
use crate::labels::json;
use crate::labels::kind::{VIA_COLUMN, as_column};
use crate::labels::scalar::{Number, Scalar};
use crate::{Error, Result, file};

const COLUMNS: [&str; 4] = ["filename", "file_size", VIA_COLUMN, "region_attributes"];

/// An export has only the records.
#[derive(Default)]
pub(super) struct Project {
    pub(super) records: Vec<Record>,
    /// How each attribute of regions is declared, by its name.
    pub(super) attributes: Value,
    pub(super) photo_folder: String,
}

#[derive(Deserialize)]
#[serde(expecting = "a photo with a filename and regions")]
pub(super) struct Record {
    pub(super) filename: String,
    size: Option<Scalar>,
    regions: Option<Values<Option<Region>>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a region with shape_attributes")]
pub(super) struct Region {
    pub(super) shape_attributes: Geometry,
    pub(super) region_attributes: Option<BTreeMap<String, Value>>,
}

#[derive(Deserialize)]
pub(super) struct Geometry {
    #[serde(default)]
    pub(super) name: String,
    pub(super) all_points_x: Option<Vec<Number>>,
    pub(super) all_points_y: Option<Vec<Number>>,
    pub(super) x: Option<Number>,
    pub(super) y: Option<Number>,
    pub(super) width: Option<Number>,
    pub(super) height: Option<Number>,
    pub(super) cx: Option<Number>,
    pub(super) cy: Option<Number>,
    pub(super) r: Option<Number>,
    pub(super) rx: Option<Number>,
    pub(super) ry: Option<Number>,
    pub(super) theta: Option<Number>,
}

impl Record {
    /// The length of the photo's file, if it is noted.
    pub(super) fn bytes(&self) -> Option<u64> {
        self.size.as_ref()?.to_string().parse().ok().filter(|&size| size > 0)
    }

    pub(super) fn regions(&self) -> impl Iterator<Item = &Region> {
        self.regions.iter().flat_map(|regions| &regions.0).flatten()
    }
}

impl Project {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let bytes = json::read_bytes(path)?;
        if has_extension(path, &["csv"]) {
            let records = rows(&file::text(path, &bytes)?);
            let records = records.map_err(|cause| Error::Annotations { path: path.into(), cause })?;
            return Ok(Self { records, ..Self::default() });
        }
        #[derive(Deserialize)]
        struct Saved {
            #[serde(rename = "_via_img_metadata")]
            records: Option<Values<Record>>,
            #[serde(rename = "_via_attributes", default)]
            attributes: Value,
            #[serde(rename = "_via_settings", default)]
            settings: Value,
            #[serde(default)]
            project: Value,
        }
        let text = json::text(path, &bytes)?;
        let Saved { records, attributes, settings, project } = json::parse(path, &text, "a VIA file", false)?;
        if project.get("pname").is_some() {
            let cause = "it is a project of VIA 3, and only the files of VIA 1 and 2 are read".into();
            return Err(Error::Annotations { path: path.into(), cause });
        }
        let Values(records) = records.map_or_else(|| json::parse(path, &text, "a VIA export", false), Ok)?;
        let photo_folder = settings["core"]["default_filepath"].as_str().unwrap_or_default().into();
        Ok(Self { records, attributes: attributes["region"].clone(), photo_folder })
    }
}

/// A row is a region, with JSON in its cells. A photo without regions has a row with an empty shape.
fn rows(text: &str) -> Result<Vec<Record>, String> {
    // A spreadsheet may have saved it, with a title above the header and its own separator.
    let lines = text.split_inclusive(['\r', '\n']);
    let title: usize = lines.take_while(|line| !as_column(line).contains(VIA_COLUMN)).map(str::len).sum();
    let separator = text[title..].bytes().find(|byte| b",;\t|".contains(byte)).unwrap_or(b',');
    let mut options = csv::ReaderBuilder::new();
    let mut reader =
        options.delimiter(separator).trim(csv::Trim::All).flexible(true).from_reader(&text.as_bytes()[title..]);
    let header = reader.headers().map_err(|cause| cause.to_string())?.clone();
    let [name, size, shape, attributes] =
        COLUMNS.map(|name| header.iter().position(|own| as_column(own.trim_start_matches('#')) == name));
    let (name, shape) = name.zip(shape).ok_or_else(|| format!("it lacks VIA's columns filename and {VIA_COLUMN}"))?;
    let (mut records, mut places) = (Vec::<Record>::new(), HashMap::<String, usize>::new());
    for (number, row) in (1..).zip(reader.records()) {
        let row = row.map_err(|cause| cause.to_string())?;
        if row.iter().all(str::is_empty) {
            continue;
        } else if row.len() != header.len() {
            return Err(format!("row {number} below the header has {} cells, not {}", row.len(), header.len()));
        }
        let record =
            Record { filename: row[name].into(), size: size.map(|at| Scalar::Text(row[at].into())), regions: None };
        let is_same =
            |place: &usize| record.bytes().zip(records[*place].bytes()).is_none_or(|(own, other)| own == other);
        let place = places.get(&record.filename).copied().filter(is_same).unwrap_or(records.len());
        if place == records.len() {
            places.insert(record.filename.clone(), place);
            records.push(record);
        }
        if row[shape] != *"{}" {
            let fault = |cause: serde_json::Error| format!("row {number} below the header is not a region: {cause}");
            let attributes = attributes.map(|at| &row[at]).filter(|cell| !cell.is_empty());
            let region = Region {
                shape_attributes: serde_json::from_str(&row[shape]).map_err(fault)?,
                region_attributes: attributes.map(serde_json::from_str).transpose().map_err(fault)?,
            };
            records[place].regions.get_or_insert_with(|| Values(Vec::new())).0.push(Some(region));
        }
    }
    Ok(records)
}

/// The entries of a list, or the values of an object in their order. VIA 1 has objects where VIA 2 has lists.
struct Values<T>(Vec<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Values<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValuesVisitor(PhantomData))
    }
}

struct ValuesVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for ValuesVisitor<T> {
    type Value = Values<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list or an object")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Values<T>, A::Error> {
        std::iter::from_fn(|| list.next_element().transpose()).collect::<Result<_, _>>().map(Values)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Values<T>, A::Error> {
        let entries = std::iter::from_fn(|| map.next_entry::<IgnoredAny, T>().transpose());
        entries.map(|entry| entry.map(|(_, value)| value)).collect::<Result<_, _>>().map(Values)
    }
}
