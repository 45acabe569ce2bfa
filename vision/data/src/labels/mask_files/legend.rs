//! The names of the classes that values stand for.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::pixel_value::{BLACK, Colour, IGNORED, PixelValue, voc_index};
use crate::labels::folder::{Split, children, named};
use crate::{Result, file};

const FILE_NAMES: [&str; 3] = ["labelmap.txt", "class_names.txt", "classes.txt"];
const BACKGROUND_NAMES: [&str; 4] = ["background", "bg", "unlabeled", "unlabelled"];
const VOC_NAMES: &str = "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse \
    motorbike person pottedplant sheep sofa train tvmonitor";

/// Classes sort by their values.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Class {
    pub(super) rank: PixelValue,
    pub(super) name: String,
}

/// Without names, it calls each class after its value.
#[derive(Default)]
pub(super) struct Legend {
    /// If there is a file, it must name every value.
    pub(super) path: Option<PathBuf>,
    /// By number, from the background on.
    names: Vec<String>,
    numbers: HashMap<Colour, u64>,
}

impl Legend {
    /// Reads the file in or beside a folder of masks, or above its split.
    pub(super) fn near(masks: &Path) -> Result<Option<Self>> {
        let levels = if masks.ancestors().take(2).any(|folder| Split::of(folder).is_some()) { 3 } else { 2 };
        let folders = std::iter::successors(Some(masks.to_owned()), |inner| {
            Some(inner.parent().filter(|outer| outer.is_dir()).map_or_else(|| inner.join(".."), Path::to_owned))
        });
        let find = |folder: PathBuf| named(&children(&folder).ok()?, &FILE_NAMES).cloned();
        let Some(path) = folders.take(levels).find_map(find) else { return Ok(None) };
        Ok(Some(Self::of(file::read_lines(&path)?, Some(path))))
    }

    pub(super) fn of_voc() -> Self {
        Self::of(VOC_NAMES.split(' ').map(String::from).collect(), None)
    }

    /// A line is a name as labelme writes it, or `name:red,green,blue:parts:actions` as CVAT does.
    fn of(lines: Vec<String>, path: Option<PathBuf>) -> Self {
        let colour = |field: &str| -> Option<Colour> {
            field.split(',').map(|level| level.trim().parse().ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
        };
        let lines = lines.iter().filter(|line| !line.starts_with("# ") && *line != "__ignore__");
        let mut entries: Vec<_> = lines
            .map(|line| {
                let fields: Vec<_> = line.split(':').collect();
                match (1..fields.len()).find(|&at| colour(fields[at]).is_some()) {
                    Some(at) => (fields[..at].join(":"), colour(fields[at])),
                    None => (line.trim_end_matches(':').into(), None),
                }
            })
            .collect();
        if !entries.iter().any(|(name, _)| is_background(name)) {
            entries.insert(0, (BACKGROUND_NAMES[0].into(), None));
        }
        let numbers = entries.iter().zip(0..).filter_map(|((_, colour), number)| Some(((*colour)?, number))).collect();
        Self { path, names: entries.into_iter().map(|(name, _)| name).collect(), numbers }
    }

    /// The class of a value, or nothing for the background and for pixels that are to be ignored.
    pub(super) fn class(&self, pixel_value: PixelValue) -> Result<Option<Class>, String> {
        let number = match pixel_value {
            PixelValue::Colour(colour) | PixelValue::Indexed(_, colour) if self.numbers.contains_key(&colour) => {
                Some(self.numbers[&colour])
            }
            PixelValue::Number(0) | PixelValue::Colour(BLACK) => return Ok(None),
            PixelValue::Number(number) => {
                Some(u8::try_from(number).ok().and_then(|grey| self.numbers.get(&[grey; 3])).map_or(number, |&own| own))
            }
            PixelValue::Indexed(number, _) => Some(number),
            PixelValue::Colour(colour) => {
                let grey = (colour == [colour[0]; 3]).then_some(colour[0].into());
                let by_palette = voc_index(colour).filter(|_| self.numbers.is_empty());
                by_palette.filter(|&index| index < self.names.len() as u64).or(grey)
            }
        };
        match (number.and_then(|number| Some((number, self.names.get(number as usize)?))), &self.path) {
            (Some((_, name)), _) if is_background(name) => Ok(None),
            (Some((number, name)), _) => Ok(Some(Class { rank: PixelValue::Number(number), name: name.trim().into() })),
            (None, _) if number == Some(IGNORED) && !self.names.is_empty() => Ok(None),
            (None, Some(path)) => Err(format!("its value {pixel_value} is not a class of {}", path.display())),
            (None, None) => {
                Ok(Some(Class { rank: pixel_value.canonical(), name: format!("class {}", pixel_value.canonical()) }))
            }
        }
    }
}

fn is_background(name: &str) -> bool {
    BACKGROUND_NAMES.iter().any(|known| name.trim_matches(['_', ' ']).eq_ignore_ascii_case(known))
}
