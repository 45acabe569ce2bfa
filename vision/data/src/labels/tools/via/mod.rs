//! The VGG Image Annotator, versions 1 and 2: exports as JSON or CSV, and projects.

mod class_attribute;
mod file;

use std::path::Path;

use rayon::prelude::*;

use super::figure::Figure;
use super::shapes::{Drawing, Shape};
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
    let read = |record: &Record| {
        let shape = |(place, region): (usize, &Region)| {
            let (class, figure) = match (classes.class_of(region), figure(&region.shape_attributes)) {
                (Ok(class), Ok(figure)) => (class, figure),
                (Err(cause), _) | (_, Err(cause)) => (super::shapes::class_named(""), Figure::Faulty(cause)),
            };
            Shape { title: format!("number {place}"), class, group: None, figure }
        };
        let shapes: Vec<_> = (1..).zip(record.regions()).map(shape).collect();
        let names = [record.filename.clone(), format!("{}/{}", project.photo_folder, record.filename)];
        let path = names.iter().find_map(|name| locator.locate(name).ok());
        let size = path.as_deref().map_or(Ok(None), |path| labelled_size(path, record, &shapes));
        let sides = [0, 1].map(|axis| Some(Number((*size.as_ref().ok()?)?[axis] as f64)));
        let photo = ListedPhoto { path, ..Image::named(record.filename.clone(), sides).into() };
        (Drawing { photo, file: record.filename.clone(), shapes }, size.err())
    };
    let (drawings, refusals): (Vec<_>, Vec<_>) = project.records.par_iter().map(read).unzip();
    problems.extend(refusals.into_iter().flatten());
    Ok(Listing::from_drawings(path, drawings, problems))
}

/// VIA notes no size, and browsers began to follow EXIF only in 2020. So the shapes tell the way up, where they can.
fn labelled_size(path: &Path, record: &Record, shapes: &[Shape]) -> Result<Option<[usize; 2]>, Problem> {
    let Ok(header) = Header::read(path) else { return Ok(None) };
    let reach = [0, 1].map(|axis| shapes.iter().map(|shape| shape.figure.reach()[axis]).fold(0.0, f64::max));
    let fits = |size: &[usize; 2]| (0..2).all(|axis| reach[axis] <= size[axis] as f64 * (1.0 + OVERHANG));
    let has_changed = || {
        let noted = record.size.as_ref().and_then(|size| size.to_string().parse::<u64>().ok()).filter(|&size| size > 0);
        noted.zip(path.metadata().ok()).is_some_and(|(noted, file)| noted != file.len())
    };
    match [header.upright_size(), header.stored_size].map(|size| Some(size).filter(fits)) {
        [Some(size), None] | [None, Some(size)] => Ok(Some(size)),
        [None, None] if has_changed() => {
            let ([width, height], [right, bottom]) = (header.upright_size(), reach.map(f64::round));
            let cause = format!("the photo is {width}x{height}, but its labels reach to {right}x{bottom}");
            Err(Problem::refusal(&record.filename, cause + ", and it is not the file that was labelled"))
        }
        _ => Ok(None),
    }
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
        "point" | "none" | "" => Figure::without_area(&name),
        _ => return Err(format!("its shape {name:?} is not known")),
    })
}
