//! The annotation file as it is written.

use std::path::Path;

use rayon::prelude::*;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::outline::Outline;
use super::scalar::{Flag, Id, Number, Scalar};
use crate::{Error, Result, file};

const MAX_FILE_BYTES: u64 = 4 << 30;
const MAX_ANNOTATIONS: usize = 20_000_000;

pub(super) fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    file::read(path, MAX_FILE_BYTES)
}

/// Parses the bytes of a JSON file that should hold `what`, which is a list or an object.
pub(super) fn parse<'a, T: Deserialize<'a>>(path: &Path, bytes: &'a [u8], what: &str, is_list: bool) -> Result<T> {
    let refuse = |cause: String| Error::Annotations { path: path.into(), cause };
    let text = str::from_utf8(bytes).map_err(|cause| refuse(format!("not UTF-8 text ({cause}); save it as UTF-8")))?;
    let text = text.trim_start_matches('\u{feff}');
    // Serde would take a list for an object's fields in order, and blame its first entry.
    match (text.trim_start().chars().next(), is_list) {
        (Some('['), false) => Err(format!("it holds a list, not {what}")),
        (Some('{'), true) => Err(format!("it holds an object, not {what}")),
        _ => serde_json::from_str(text).map_err(|cause| explain(&cause, text, what)),
    }
    .map_err(refuse)
}

fn explain(cause: &serde_json::Error, text: &str, what: &str) -> String {
    let line = text.lines().nth(cause.line().saturating_sub(1)).unwrap_or_default();
    let found = line.get(cause.column().saturating_sub(1)..).unwrap_or_default();
    // Python writes these, though JSON has no such numbers.
    match ["NaN", "Infinity"].iter().find(|word| found.starts_with(**word)) {
        _ if cause.is_eof() => format!("the JSON is cut short ({cause})"),
        Some(word) if cause.is_syntax() => format!("it holds {word} in place of a number ({cause})"),
        _ => format!("not {what}: {cause}"),
    }
}

pub(super) struct File {
    pub(super) images: Vec<Image>,
    pub(super) annotations: Vec<Annotation>,
    pub(super) categories: Vec<Category>,
}

impl File {
    /// Each annotation is parsed apart: in parallel, and so that one fault does not hide the next.
    pub(super) fn read(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Lists<'a> {
            images: Vec<Image>,
            #[serde(borrow)]
            annotations: Vec<&'a RawValue>,
            categories: Vec<Category>,
        }
        let bytes = read_bytes(path)?;
        let Lists { images, annotations, categories } =
            parse(path, &bytes, "a COCO object with images, annotations and categories", false)?;
        if annotations.len() > MAX_ANNOTATIONS {
            let cause = format!("its {} annotations are past the limit of {MAX_ANNOTATIONS}", annotations.len());
            return Err(Error::Annotations { path: path.into(), cause });
        }
        Ok(Self {
            images,
            annotations: annotations.par_iter().map(|text| Annotation::parse(text.get())).collect(),
            categories,
        })
    }
}

#[derive(Deserialize)]
#[serde(expecting = "an image with an id and a file_name")]
pub(super) struct Image {
    pub(super) id: Id,
    /// Scoring a results file needs no photos.
    #[serde(default)]
    pub(super) file_name: String,
    pub(super) width: Option<Number>,
    pub(super) height: Option<Number>,
}

impl Image {
    /// Tools that did not open the photo write 0 or -1.
    pub(super) fn stated_sides(&self) -> [Option<f64>; 2] {
        [self.width, self.height].map(|side| side.map(|side| side.0).filter(|&side| side > 0.0))
    }

    pub(super) fn stated_size(&self) -> Option<[usize; 2]> {
        let [width, height] = self.stated_sides();
        Some([width? as usize, height? as usize])
    }
}

#[derive(Deserialize)]
#[serde(expecting = "a category with an id and a name")]
pub(super) struct Category {
    pub(super) id: Id,
    pub(super) name: Scalar,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an annotation with an image_id and a category_id")]
pub(super) struct Annotation {
    pub(super) id: Option<Id>,
    pub(super) image_id: Option<Id>,
    pub(super) category_id: Option<Id>,
    pub(super) bbox: Option<Vec<Number>>,
    pub(super) area: Option<Number>,
    pub(super) segmentation: Option<Outline>,
    pub(super) iscrowd: Option<Flag>,
    /// Why it could not be parsed.
    #[serde(skip)]
    pub(super) fault: Option<Box<str>>,
}

impl Annotation {
    fn parse(text: &str) -> Self {
        #[derive(Deserialize)]
        struct Named {
            id: Id,
        }
        serde_json::from_str(text).unwrap_or_else(|cause| {
            // The place is one within this annotation, and would mislead.
            let fault = cause.to_string().replace(&format!(" at line {} column {}", cause.line(), cause.column()), "");
            let id = serde_json::from_str(text).ok().map(|Named { id }| id);
            Self { id, fault: Some(fault.into()), ..Self::default() }
        })
    }

    pub(super) fn is_crowd(&self) -> bool {
        self.iscrowd.is_some_and(|flag| flag.0)
    }
}

pub(super) fn numbers(list: &Option<Vec<Number>>) -> Vec<f64> {
    list.iter().flatten().map(|number| number.0).collect()
}
