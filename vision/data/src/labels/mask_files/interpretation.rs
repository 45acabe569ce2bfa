//! How the values in a folder of masks become objects and classes.

use std::path::Path;

use super::file::MaskFile;
use super::legend::{Class, Legend};
use super::meaning::{self, Evidence};
use crate::Result;
use crate::labels::Problem;
use crate::labels::folder::{Split, mentions};
use crate::labels::json::Annotation;
use crate::labels::layout::Voc;
use crate::labels::outline::{Counts, Outline, Runs};
use crate::labels::scalar::{Id, Number};

/// A folder with one of these in its name holds ids, whatever they look like.
const ID_WORDS: [&str; 2] = ["instance", "segmentationobject"];
const CLASS_WORDS: [&str; 2] = ["semantic", "class"];

pub(super) type LabelledAnnotation = (Class, Annotation);

pub(super) struct Interpretation {
    objects: Objects,
    classes: Classes,
}

enum Objects {
    Pieces,
    Values,
    /// But each piece in a file that is black and white.
    ValuesButWhite,
}

enum Classes {
    One(Class),
    ByValue(Legend),
}

impl Interpretation {
    pub(super) fn of_values(class: Class) -> Self {
        Self { objects: Objects::Values, classes: Classes::One(class) }
    }

    pub(super) fn of_one_class(
        class: Class,
        files: &[&MaskFile],
        each_piece: bool,
        problems: &mut Vec<Problem>,
    ) -> Self {
        let are_two_valued = meaning::are_two_valued(files);
        if are_two_valued && let Some(file) = meaning::hint_of_inversion(files) {
            let cause =
                "one object fills it to all four edges, as in most masks; if the objects are black, invert them";
            problems.push(Problem::warning(file.path.display(), cause, "black is the background"));
        }
        let objects = match each_piece || are_two_valued {
            true => Objects::Pieces,
            false if meaning::white_is_an_id(files) => Objects::Values,
            false => Objects::ValuesButWhite,
        };
        Self { objects, classes: Classes::One(class) }
    }

    /// Gives nothing if it refuses the masks.
    pub(super) fn unless_classes(
        class: Class,
        masks: &Path,
        files: &[&MaskFile],
        problems: &mut Vec<Problem>,
    ) -> Option<Self> {
        if !is_named(masks, &ID_WORDS) && !meaning::are_two_valued(files) {
            let otherwise = ". If they do hold ids, name their folder `instances`";
            if let Some((file, evidence)) = sign_of_classes(masks, files) {
                problems.push(refusal_of_classes(file, &evidence, otherwise));
                return None;
            }
            if let Some((file, hint)) = meaning::hint_of_classes(files) {
                let cause = format!("{hint}, so the masks may hold classes: if so, give --masks-as-classes{otherwise}");
                problems.push(Problem::warning(file.path.display(), cause, "each value is one object"));
            }
        }
        Some(Self::of_one_class(class, files, false, problems))
    }

    pub(super) fn of_classes(legend: Legend) -> Self {
        Self { objects: Objects::Pieces, classes: Classes::ByValue(legend) }
    }

    /// Gives nothing if it refuses the masks.
    pub(super) fn of_voc(
        voc: &Voc,
        masks: &Path,
        files: &[&MaskFile],
        as_classes: bool,
        problems: &mut Vec<Problem>,
    ) -> Result<Option<Self>> {
        let legend = Legend::near(&voc.classes)?.unwrap_or_else(|| {
            let cause = "no class_names.txt or labelmap.txt names its classes";
            problems.push(Problem::warning(voc.classes.display(), cause, "they take Pascal VOC's names"));
            Legend::of_voc()
        });
        if voc.classes != masks {
            return Ok(Some(Self { objects: Objects::Values, classes: Classes::ByValue(legend) }));
        }
        match files.iter().find(|file| !file.pixel_values.is_empty()) {
            Some(file) if !as_classes && !meaning::are_two_valued(files) => {
                problems.push(refusal_of_classes(file, "there is no SegmentationObject folder", ""));
                Ok(None)
            }
            _ => Ok(Some(Self::of_classes(legend))),
        }
    }

    pub(super) fn annotations(
        &self,
        file: &MaskFile,
        problems: &mut Vec<Problem>,
    ) -> Result<Vec<LabelledAnnotation>, String> {
        let each_piece = match self.objects {
            Objects::Pieces => true,
            Objects::Values => false,
            Objects::ValuesButWhite => file.pixel_values.values().all(|pixel_value| pixel_value.is_white()),
        };
        let (size, mut annotations) = ([1, 0].map(|axis| Number(file.pieces.size[axis] as f64)), Vec::new());
        for (value, counts) in file.pieces.objects(each_piece) {
            let class = match &self.classes {
                Classes::One(class) => Some(class.clone()),
                Classes::ByValue(legend) => legend.class(file.pixel_values[&value])?,
            };
            let segmentation = Some(Outline::Runs(Runs { size, counts: Counts::Plain(counts) }));
            let annotation = Annotation { id: Some(Id::Number(value.into())), segmentation, ..Annotation::default() };
            match class {
                Some(class) => annotations.push((class, annotation)),
                None if each_piece => {}
                None => {
                    let problem = Problem::warning(file.path.display(), "its pixels have no class", "left out");
                    problems.push(problem.of(value.to_string()));
                }
            }
        }
        Ok(annotations)
    }
}

fn is_named(masks: &Path, words: &[&str]) -> bool {
    let above_split = masks.parent().filter(|_| Split::of(masks).is_some());
    [masks].into_iter().chain(above_split).any(|folder| mentions(folder, words))
}

fn sign_of_classes<'a>(masks: &Path, files: &[&'a MaskFile]) -> Option<Evidence<'a>> {
    let by_name = || {
        let file = files.iter().find(|file| !file.pixel_values.is_empty()).filter(|_| is_named(masks, &CLASS_WORDS))?;
        Some((*file, "its folder is named for classes".into()))
    };
    meaning::sign_of_classes(files).or_else(by_name).or_else(|| {
        let legend = Legend::near(masks).ok()??;
        let names_all = files
            .iter()
            .flat_map(|file| file.pixel_values.values())
            .all(|&pixel_value| legend.class(pixel_value).is_ok());
        let file = files.iter().find(|file| names_all && !file.pixel_values.is_empty())?;
        Some((*file, format!("{} names its values", legend.path?.display())))
    })
}

fn refusal_of_classes(file: &MaskFile, evidence: &str, otherwise: &str) -> Problem {
    let advice = "give --masks-as-classes, and each connected piece is an object";
    let cause = format!("{evidence}, so the masks seem to hold classes and not objects: {advice}{otherwise}");
    Problem::refusal(file.path.display(), cause)
}
