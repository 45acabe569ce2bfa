//! Makes objects of the shapes on each photo.

use std::collections::HashMap;
use std::path::Path;

use super::figure::Figure;
use crate::labels::Problem;
use crate::labels::json::Annotation;
use crate::labels::listing::{ListedAnnotation, ListedPhoto, Listing};
use crate::labels::outline::Outline;
use crate::labels::scalar::Id;
use crate::mask::Patch;

/// Its id and its name. Where a format has no ids, the name is the id.
pub(super) type Class = (Id, String);

pub(super) fn class_named(name: &str) -> Class {
    (Id::Text(name.into()), name.into())
}

pub(super) struct Shape {
    /// How messages name it.
    pub(super) title: String,
    pub(super) class: Class,
    /// The shapes of one class and one group are one object.
    pub(super) group: Option<Id>,
    pub(super) figure: Figure,
}

pub(super) struct Drawing {
    pub(super) photo: ListedPhoto,
    /// The file that messages about its shapes name.
    pub(super) file: String,
    pub(super) shapes: Vec<Shape>,
}

struct Parts {
    title: String,
    class: Class,
    polygons: Vec<Vec<f64>>,
    patches: Vec<Patch>,
    are_fractions: bool,
}

impl Listing {
    pub(super) fn from_drawings(source: &Path, drawings: Vec<Drawing>, mut problems: Vec<Problem>) -> Self {
        let count = |test: fn(&Figure) -> bool| {
            drawings.iter().flat_map(|drawing| &drawing.shapes).filter(|shape| test(&shape.figure)).count()
        };
        let outlines = count(|figure| matches!(figure, Figure::Polygon(_) | Figure::Fractions(_) | Figure::Painted(_)));
        let rectangles = count(|figure| matches!(figure, Figure::Rectangle(_)));
        let has_only_boxes = outlines + rectangles == 0 && count(|figure| matches!(figure, Figure::Box)) > 0;
        if has_only_boxes {
            let cause = "it has only boxes, as a set for detection has; export polygons or masks";
            problems.push(Problem::refusal(source.display(), cause));
        } else if outlines == 0 && rectangles > 0 {
            let cause = "every object is a rectangle, as in a set for detection";
            problems.push(Problem::warning(source.display(), cause, "their masks are rectangles"));
        }
        let list = |Drawing { photo, file, mut shapes }| {
            shapes.retain(|shape| !(has_only_boxes && matches!(shape.figure, Figure::Box)));
            (photo, objects(shapes, &file, &mut problems))
        };
        let photos = drawings.into_iter().map(list).collect();
        Self::from_classes(photos, |_, class| class, problems)
    }
}

fn objects(shapes: Vec<Shape>, file: &str, problems: &mut Vec<Problem>) -> Vec<(Class, ListedAnnotation)> {
    let (mut objects, mut groups) = (Vec::new(), HashMap::new());
    for Shape { title, class, group, figure } in shapes {
        let are_fractions = matches!(figure, Figure::Fractions(_));
        let left_out = |cause: String| Err(Problem::warning(file, cause, "left out"));
        let part = match figure {
            Figure::Faulty(cause) => Err(Problem::refusal(file, cause)),
            Figure::Skipped(cause) => left_out(cause),
            Figure::Box => left_out("it is a box, with no outline".into()),
            _ if class.1.is_empty() => left_out("it has no class".into()),
            Figure::Painted(patch) => Ok((None, Some(patch))),
            Figure::Polygon(polygon) | Figure::Rectangle(polygon) | Figure::Fractions(polygon) => {
                Ok((Some(polygon), None))
            }
        };
        match part {
            Ok((polygon, patch)) => {
                let next = objects.len();
                let at = group.map_or(next, |group| *groups.entry((class.clone(), group)).or_insert(next));
                if at == next {
                    objects.push(Parts { title, class, polygons: Vec::new(), patches: Vec::new(), are_fractions });
                }
                objects[at].polygons.extend(polygon);
                objects[at].patches.extend(patch);
            }
            Err(problem) => problems.push(problem.of(title)),
        }
    }
    objects.into_iter().map(Parts::into_annotation).collect()
}

impl Parts {
    fn into_annotation(self) -> (Class, ListedAnnotation) {
        let Self { title, class, mut polygons, patches, are_fractions } = self;
        polygons.shrink_to_fit();
        let outline = match (patches.is_empty(), are_fractions) {
            (false, _) => Outline::Painted(patches, polygons),
            (true, true) => Outline::Fractions(polygons),
            (true, false) => Outline::Polygons(polygons),
        };
        let id = Some(Id::Text(title.into()));
        (class, Annotation { id, segmentation: Some(outline), ..Annotation::default() }.into())
    }
}
