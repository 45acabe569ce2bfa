//! The annotation file as it is written.

use std::borrow::Cow;
use std::path::Path;

use rayon::prelude::*;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::outline::Outline;
use super::scalar::{Flag, Id, Number, Scalar};
use crate::{Error, Result, file};

const MAX_FILE_BYTES: u64 = 4 << 30;
const MAX_ANNOTATIONS: usize = 20_000_000;

pub(super) fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    file::read(path, MAX_FILE_BYTES)
}

/// The text of a JSON file, with null for the NaN and Infinity that Python writes, though JSON has no such numbers.
pub(super) fn text<'a>(path: &Path, bytes: &'a [u8]) -> Result<Cow<'a, str>> {
    const WORDS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];
    let text = file::text(path, bytes)?;
    if !WORDS[..2].iter().any(|word| text.contains(word)) {
        return Ok(text);
    }
    let (mut mended, mut copied, mut in_string) = (String::with_capacity(text.len()), 0, false);
    let mut bytes = text.bytes().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            b'N' | b'I' | b'-' if !in_string && at >= copied => {
                if let Some(word) = WORDS.iter().find(|word| text[at..].starts_with(**word)) {
                    mended.extend([&text[copied..at], "null"]);
                    copied = at + word.len();
                }
            }
            _ => {}
        }
    }
    Ok((mended + &text[copied..]).into())
}

/// Parses the text of a JSON file that should hold `what`, which is a list or an object.
pub(super) fn parse<'a, T: Deserialize<'a>>(path: &Path, text: &'a str, what: &str, is_list: bool) -> Result<T> {
    let refuse = |cause: String| Error::Annotations { path: path.into(), cause };
    let explain = |cause: serde_json::Error| match cause.is_eof() {
        true => format!("the JSON is cut short ({cause})"),
        false => format!("not {what}: {cause}"),
    };
    // Serde would take a list for an object's fields in order, and blame its first entry.
    match (text.trim_start().chars().next(), is_list) {
        (Some('['), false) => Err(format!("it holds a list, not {what}")),
        (Some('{'), true) => Err(format!("it holds an object, not {what}")),
        _ => serde_json::from_str(text).map_err(explain),
    }
    .map_err(refuse)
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
        let text = text(path, &bytes)?;
        let Lists { images, annotations, categories } =
            parse(path, &text, "a COCO object with images, annotations and categories", false)?;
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
#[serde(from = "WrittenImage")]
pub(super) struct Image {
    pub(super) id: Id,
    /// May be empty: scoring a results file needs no photos.
    pub(super) file_name: String,
    pub(super) width: Option<Number>,
    pub(super) height: Option<Number>,
}

#[derive(Deserialize)]
#[serde(expecting = "an image with an id and a file_name")]
struct WrittenImage {
    id: Id,
    file_name: Option<String>,
    /// LVIS names its photos by this alone. Tools that have none write all sorts of things.
    coco_url: Option<Value>,
    width: Option<Number>,
    height: Option<Number>,
}

impl From<WrittenImage> for Image {
    fn from(WrittenImage { id, file_name, coco_url, width, height }: WrittenImage) -> Self {
        let file_name = file_name.filter(|name| !name.is_empty()).or_else(|| Some(coco_url?.as_str()?.into()));
        Self { id, file_name: file_name.unwrap_or_default(), width, height }
    }
}

impl Image {
    /// For the formats in which a photo has no id.
    pub(super) fn named(file_name: String, [width, height]: [Option<Number>; 2]) -> Self {
        Self { id: Id::Number(0), file_name, width, height }
    }

    /// Whether each side that is stated is that of this size.
    pub(super) fn fits(&self, size: [usize; 2]) -> bool {
        self.stated_sides().into_iter().zip(size).all(|(stated, side)| stated.is_none_or(|own| own == side as f64))
    }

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
    pub(super) bbox: Option<StatedBox>,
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

/// The box of an empty mask is often written with NaN.
pub(super) type StatedBox = Vec<Option<Number>>;

pub(super) fn numbers(bbox: &Option<StatedBox>) -> Vec<f64> {
    bbox.iter().flatten().map(|number| number.map_or(f64::NAN, |number| number.0)).collect()
}
