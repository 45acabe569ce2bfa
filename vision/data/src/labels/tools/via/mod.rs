//! The VGG Image Annotator, versions 1 and 2: exports as JSON or CSV, and projects.

mod class_attribute;
mod file;

use std::collections::{HashMap, HashSet};
use std::path::Path;

use rayon::prelude::*;

use super::figure::Figure;
use super::shapes::{Drawing, Shape, class_named};
use super::typed_names;
use crate::Result;
use crate::labels::json::Image;
use crate::labels::listing::{ListedPhoto, Listing};
use crate::labels::locate::Locator;
use crate::labels::scalar::Number;
use crate::labels::{Problem, Source};
use crate::photo::Header;
use class_attribute::ClassAttribute;
use file::{Geometry, Project, Record, Region};

/// The share of a side by which shapes may reach past it, as a circle at the edge does.
const OVERHANG: f64 = 0.05;

pub(in crate::labels) fn list(source: &Source) -> Result<Listing> {
    let (path, mut problems) = (source.path(), Vec::new());
    let project = Project::read(path)?;
    let classes = ClassAttribute::choose(&project, path, &mut problems)?;
    let locator = Locator::new(&source.photo_folders);
    let mut sizes = HashMap::<_, HashSet<_>>::new();
    project.records.iter().for_each(|record| sizes.entry(&record.filename).or_default().extend(record.bytes()));
    let read = |record: &Record| {
        let shape = |(place, region): (usize, &Region)| {
            let (class, figure) = match (classes.class_of(region), figure(&region.shape_attributes)) {
                (Ok(class), Ok(figure)) => (class, figure),
                (Err(cause), _) | (_, Err(cause)) => (class_named(""), Figure::Faulty(cause)),
            };
            Shape { title: format!("number {place}"), class, group: None, figure }
        };
        let shapes: Vec<_> = (1..).zip(record.regions()).map(shape).collect();
        let names = [record.filename.clone(), format!("{}/{}", project.photo_folder, record.filename)];
        let path = names.iter().find_map(|name| locator.locate(name).ok());
        let size = match &path {
            // VIA drops a photo's folders, and tells those of one name apart by their bytes.
            Some(path) if sizes[&record.filename].len() > 1 && has_changed(path, record) => {
                let cause = format!("several photos have this name, and one of them is not {}", path.display());
                Err(Problem::refusal(&record.filename, cause))
            }
            Some(path) => labelled_size(path, record, &shapes),
            None => Ok(None),
        };
        let sides = [0, 1].map(|axis| Some(Number((*size.as_ref().ok()?)?[axis] as f64)));
        let photo = ListedPhoto { path, ..Image::named(record.filename.clone(), sides).into() };
        (Drawing { photo, file: record.filename.clone(), shapes }, size.err())
    };
    let (mut drawings, refusals): (Vec<_>, Vec<_>) = project.records.par_iter().map(read).unzip();
    problems.extend(refusals.into_iter().flatten());
    problems.extend(typed_names::unify(&mut drawings, path));
    Ok(Listing::from_drawings(path, drawings, problems))
}

/// VIA notes no size, and browsers began to follow EXIF only in 2020. So the shapes tell the way up, where they can.
fn labelled_size(path: &Path, record: &Record, shapes: &[Shape]) -> Result<Option<[usize; 2]>, Problem> {
    let Ok(header) = Header::read(path) else { return Ok(None) };
    let reach = [0, 1].map(|axis| shapes.iter().map(|shape| shape.figure.reach()[axis]).fold(0.0, f64::max));
    let fits = |size: &[usize; 2]| (0..2).all(|axis| reach[axis] <= size[axis] as f64 * (1.0 + OVERHANG));
    match [header.upright_size(), header.stored_size].map(|size| Some(size).filter(fits)) {
        [Some(size), None] | [None, Some(size)] => Ok(Some(size)),
        [None, None] if has_changed(path, record) => {
            let ([width, height], [right, bottom]) = (header.upright_size(), reach.map(f64::round));
            let cause = format!("the photo is {width}x{height}, but its labels reach to {right}x{bottom}");
            Err(Problem::refusal(&record.filename, cause + ", and it is not the file that was labelled"))
        }
        _ => Ok(None),
    }
}

fn has_changed(path: &Path, record: &Record) -> bool {
    record.bytes().zip(path.metadata().ok()).is_some_and(|(noted, file)| noted != file.len())
}

fn figure(shape: &Geometry) -> Result<Figure, String> {
    let name = shape.name.trim().to_lowercase();
    let get = |value: Option<Number>, key: &str| value.map(|value| value.0).ok_or_else(|| format!("it has no {key}"));
    let centre = || Ok::<_, String>([get(shape.cx, "cx")?, get(shape.cy, "cy")?]);
    let points = || match (&shape.all_points_x, &shape.all_points_y) {
        (Some(xs), Some(ys)) if xs.len() == ys.len() => Ok(xs.iter().zip(ys).flat_map(|(x, y)| [x.0, y.0]).collect()),
        _ => Err("its all_points_x and all_points_y are not two lists of one length"),
    };
    Ok(match name.as_str() {
        "polygon" => Figure::Polygon(points()?),
        "polyline" => Figure::line(points()?),
        "rect" => {
            let (x, y) = (get(shape.x, "x")?, get(shape.y, "y")?);
            Figure::rectangle([x, y, x + get(shape.width, "width")?, y + get(shape.height, "height")?], 0.0)
        }
        "circle" => Figure::ellipse(centre()?, [get(shape.r, "r")?; 2], 0.0),
        "ellipse" => {
            let radians = shape.theta.map_or(0.0, |theta| theta.0);
            Figure::ellipse(centre()?, [get(shape.rx, "rx")?, get(shape.ry, "ry")?], radians)
        }
        "point" | "none" => Figure::without_area(&name),
        "" => return Err("its shape has no name".into()),
        _ => return Err(format!("its shape {name:?} is not known")),
    })
}
