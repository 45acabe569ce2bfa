//! Which tool wrote a file, as far as its start tells.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::folder::has_extension;

const START_BYTES: u64 = 1 << 16;
pub(super) const VIA_COLUMN: &str = "region_shape_attributes";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Coco,
    Labelme,
    Via,
    /// It is not read, so any other labels beside it come first.
    Via3,
    Cvat,
}

impl Kind {
    pub(super) fn of(path: &Path) -> Option<Self> {
        if has_extension(path, &["json"]) {
            // COCO's categories may come first, and be many.
            let (text, is_whole) = start(path)?;
            Self::of_json(&text).or((!is_whole && !text.trim_start().starts_with('[')).then_some(Self::Coco))
        } else if has_extension(path, &["xml"]) {
            start(path)?.0.contains("<annotations").then_some(Self::Cvat)
        } else if has_extension(path, &["csv"]) {
            as_column(&start(path)?.0).contains(VIA_COLUMN).then_some(Self::Via)
        } else {
            None
        }
    }

    /// Goes by the first telling key. A parser would need the whole file.
    fn of_json(text: &str) -> Option<Self> {
        let (mut depth, mut has_filename, mut has_regions, mut is_in_project) = (0, false, false, false);
        let mut bytes = text.trim_start().starts_with('{').then(|| text.bytes().enumerate())?;
        while let Some((at, byte)) = bytes.next() {
            match byte {
                b'{' | b'[' => depth += 1,
                b'}' | b']' => depth -= 1,
                b'"' => {
                    let end = loop {
                        match bytes.next()? {
                            (_, b'\\') => _ = bytes.next(),
                            (end, b'"') => break end,
                            _ => {}
                        }
                    };
                    match (depth, &text[at + 1..end]) {
                        _ if !text[end + 1..].trim_start().starts_with(':') => {}
                        (1, "images" | "annotations") => return Some(Self::Coco),
                        (1, "shapes" | "imagePath" | "imageData") => return Some(Self::Labelme),
                        (1, key) if key.starts_with("_via_") => return Some(Self::Via),
                        (1, key) => is_in_project = key == "project",
                        (2, "pname") if is_in_project => return Some(Self::Via3),
                        (2, "filename") => has_filename = true,
                        (2, "regions") => has_regions = true,
                        _ => {}
                    }
                }
                _ => {}
            }
            if has_filename && has_regions {
                return Some(Self::Via);
            }
        }
        None
    }
}

/// A table's heading, as VIA spells it.
pub(super) fn as_column(heading: &str) -> String {
    heading.to_lowercase().replace(' ', "_")
}

pub(super) fn is_labelme(path: &Path) -> bool {
    Kind::of(path) == Some(Kind::Labelme)
}

/// The first of a file's text, and whether that is all of it.
pub(super) fn start(path: &Path) -> Option<(String, bool)> {
    let mut bytes = Vec::new();
    let length = File::open(path).ok()?.take(START_BYTES).read_to_end(&mut bytes).ok()?;
    Some((encoding_rs::UTF_8.decode(&bytes).0.into_owned(), (length as u64) < START_BYTES))
}
