//! The annotation file as it is written, with the spellings that labelling tools use for the same thing.

use std::fmt;

use serde::Deserialize;

#[derive(Deserialize)]
#[serde(expecting = "a COCO object with images, annotations and categories")]
pub(super) struct File {
    pub(super) images: Vec<Image>,
    pub(super) annotations: Vec<Annotation>,
    pub(super) categories: Vec<Category>,
}

impl File {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self, String> {
        let text = str::from_utf8(bytes).map_err(|cause| format!("not UTF-8 text ({cause}); save it as UTF-8"))?;
        let text = text.trim_start_matches('\u{feff}');
        // Serde would take a list for the three fields in order, and blame its first entry.
        if text.trim_start().starts_with('[') {
            return Err("it holds a list, not a COCO object with images, annotations and categories".into());
        }
        serde_json::from_str(text).map_err(|cause| {
            if cause.is_eof() { format!("the JSON is cut short ({cause})") } else { format!("not COCO JSON: {cause}") }
        })
    }
}

#[derive(Deserialize)]
#[serde(expecting = "an image with an id and a file_name")]
pub(super) struct Image {
    pub(super) id: Id,
    pub(super) file_name: String,
    pub(super) width: Option<Number>,
    pub(super) height: Option<Number>,
}

#[derive(Deserialize)]
#[serde(expecting = "a category with an id and a name")]
pub(super) struct Category {
    pub(super) id: Id,
    pub(super) name: Scalar,
}

#[derive(Deserialize)]
#[serde(expecting = "an annotation with an image_id and a category_id")]
pub(super) struct Annotation {
    pub(super) id: Option<Id>,
    pub(super) image_id: Id,
    pub(super) category_id: Id,
    pub(super) bbox: Option<Vec<Number>>,
    pub(super) segmentation: Option<Segmentation>,
    pub(super) iscrowd: Option<Flag>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a segmentation is neither lists of x, y numbers nor run lengths with counts and a size")]
pub(super) enum Segmentation {
    Polygons(Vec<Vec<Number>>),
    Polygon(Vec<Number>),
    Runs { size: [Number; 2], counts: Counts },
}

#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Counts {
    Plain(Vec<u32>),
    Compressed(String),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number or a string")]
pub(super) enum Scalar {
    Number(serde_json::Number),
    Text(String),
    Bool(bool),
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
            Self::Bool(value) => value.fmt(f),
        }
    }
}

/// `64`, `64.0` or `"64"`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Scalar")]
pub(super) struct Number(pub(super) f64);

impl TryFrom<Scalar> for Number {
    type Error = String;

    fn try_from(scalar: Scalar) -> Result<Self, String> {
        let value = match &scalar {
            Scalar::Number(number) => number.as_f64(),
            other => other.to_string().trim().parse().ok(),
        };
        value.map(Self).ok_or_else(|| format!("`{scalar}` is not a number"))
    }
}

/// `1`, `true` or either in quotes, and their opposites.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Scalar")]
pub(super) struct Flag(pub(super) bool);

impl TryFrom<Scalar> for Flag {
    type Error = String;

    fn try_from(scalar: Scalar) -> Result<Self, String> {
        match scalar.to_string().to_lowercase().as_str() {
            "0" | "0.0" | "false" => Ok(Self(false)),
            "1" | "1.0" | "true" => Ok(Self(true)),
            _ => Err(format!("iscrowd is `{scalar}`, not 0 or 1")),
        }
    }
}

/// `7`, `7.0` and `"7"` are one id. Numbers sort by value, before any text.
#[derive(Clone, Deserialize, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[serde(from = "Scalar")]
pub(super) enum Id {
    Number(i128),
    Text(String),
}

impl From<Scalar> for Id {
    fn from(scalar: Scalar) -> Self {
        let text = scalar.to_string();
        text.strip_suffix(".0").unwrap_or(&text).parse().map_or(Self::Text(text), Self::Number)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => write!(f, "{text:?}"),
        }
    }
}
