//! labelme and X-AnyLabeling, which write a JSON file for each photo.

use std::collections::{BTreeSet, HashSet};
use std::path::{Component, Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use image::metadata::Orientation;
use rayon::prelude::*;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::figure::Figure;
use super::shapes::{Drawing, Shape, class_named};
use super::typed_names;
use crate::labels::folder::{children, files_in, has_extension, is_photo, name_of, or_current, relative, stem};
use crate::labels::json::{self, Image};
use crate::labels::kind::is_labelme;
use crate::labels::listing::{ListedPhoto, Listing, Shown};
use crate::labels::locate::Locator;
use crate::labels::scalar::{Id, Number, Scalar};
use crate::labels::{Problem, Source};
use crate::mask::Patch;
use crate::photo::{Header, PhotoFile};
use crate::{Contrast, Error, Result};

const WHAT: &str = "a labelme file";
const NO_OBJECTS: [&str; 2] = ["__ignore__", "_background_"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct File<'a> {
    shapes: Vec<WrittenShape>,
    image_path: Option<String>,
    #[serde(borrow)]
    image_data: Option<&'a RawValue>,
    image_width: Option<Number>,
    image_height: Option<Number>,
}

#[derive(Deserialize)]
#[serde(expecting = "a shape with a label and points")]
struct WrittenShape {
    label: Option<Scalar>,
    points: Vec<[Number; 2]>,
    shape_type: Option<String>,
    group_id: Option<Id>,
    mask: Option<String>,
    /// Only X-AnyLabeling writes it.
    kie_linking: Option<IgnoredAny>,
}

struct Reader<'a> {
    /// The folder of the files, from which their names count.
    root: &'a Path,
    locator: Locator<'a>,
    /// Whether the photos' folder was named, so that no other place counts.
    has_given_photos: bool,
}

/// Reads a file, or all those in a folder and below it. After each it calls `progress` with their number.
pub(in crate::labels) fn list(
    source: &Source,
    has_given_photos: bool,
    progress: impl Fn(usize) + Sync,
) -> Result<Listing> {
    let (labels, is_folder) = (source.path(), source.path().is_dir());
    let (root, files) = match is_folder {
        true => (labels, files_in(labels, |path| has_extension(path, &["json"]))?),
        false => (labels.parent().unwrap_or(labels), vec![labels.into()]),
    };
    let reader = Reader { root, locator: Locator::new(&source.photo_folders), has_given_photos };
    let read: Vec<_> = files.par_iter().map(|path| reader.read(path)).inspect(|_| progress(files.len())).collect();
    let (mut drawings, mut problems) = (Vec::with_capacity(read.len()), Vec::new());
    for one in read {
        match one {
            Ok(drawing) => drawings.push(drawing),
            Err(problem) => problems.push(problem),
        }
    }
    if is_folder && !problems.iter().any(|problem| problem.refused) {
        problems.extend(unlabelled(&drawings, &files));
    }
    problems.extend(typed_names::unify(&mut drawings, labels));
    Ok(Listing::from_drawings(labels, drawings, problems))
}

/// The bytes of the photo that a file holds.
pub(in crate::labels) fn embedded_photo(path: &Path) -> Result<Vec<u8>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Embedded {
        image_data: String,
    }
    let Embedded { image_data } = json::parse(path, &json::text(path, &json::read_bytes(path)?)?, WHAT, false)?;
    decode(&image_data)
        .map_err(|cause| Error::Annotations { path: path.into(), cause: format!("its imageData {cause}") })
}

fn decode(text: &str) -> Result<Vec<u8>, String> {
    // Scripts break it into lines, or leave the start of a data URL on it.
    let digits = text.rsplit(',').next().unwrap_or_default().split_ascii_whitespace().collect::<String>();
    STANDARD.decode(digits).map_err(|cause| format!("is not Base64 ({cause})"))
}

impl Reader<'_> {
    fn read(&self, path: &Path) -> Result<Drawing, Problem> {
        let bytes = json::read_bytes(path)?;
        let text = json::text(path, &bytes)?;
        let file: File = json::parse(path, &text, WHAT, false).map_err(|error| {
            match serde_json::from_str::<IgnoredAny>(&text).is_ok() && !is_labelme(path) {
                true => Problem::warning(path.display(), format!("it is not {WHAT}"), "left out"),
                false => error.into(),
            }
        })?;
        let photo = self.photo(path, &file).map_err(|cause| Problem::refusal(path.display(), cause))?;
        let shapes = (1..).zip(file.shapes).map(|(place, shape)| shape.read(place)).collect();
        Ok(Drawing { photo, file: path.display().to_string(), shapes })
    }

    fn photo(&self, path: &Path, file: &File) -> Result<ListedPhoto, String> {
        let written = file.image_path.as_deref().unwrap_or_default().trim().replace('\\', "/");
        let (own, named) = (relative(self.root, path), written.rsplit('/').next().unwrap_or_default());
        let in_own_folder = |name: &str| format!("{}{name}", &own[..own.rfind('/').map_or(0, |at| at + 1)]);
        let mut image = Image::named(in_own_folder(named), [file.image_width, file.image_height]);
        let beside = || Some(path.with_file_name(&written)).filter(|photo| !self.has_given_photos && photo.is_file());
        let by_name =
            || beside().or_else(|| [&image.file_name, &written].iter().find_map(|name| self.locator.locate(name).ok()));
        // Renaming a photo and its file leaves the old name inside, which may now be another photo's.
        let is_renamed = stem(named) != stem(&name_of(path));
        let found = if file.image_data.is_some_and(|data| data.get() != "\"\"") {
            // The copy may have been compressed again, or cut to 8 bits, so the photo itself is better if it is sure.
            let sure = if self.has_given_photos { by_name() } else { beside() };
            let fits = |header: Header| image.fits(header.upright_size()) || image.fits(header.stored_size);
            sure.filter(|photo| !is_renamed && Header::read(photo).is_ok_and(fits)).unwrap_or_else(|| path.into())
        } else {
            let by_stem = || self.locator.locate(stem(&own));
            let found = if is_renamed { by_stem().ok().or_else(by_name) } else { by_name() };
            found.map_or_else(by_stem, Ok).map_err(|cause| format!("its imagePath is {written:?}, and {cause}"))?
        };
        if is_renamed {
            image.file_name = in_own_folder(&name_of(&found));
        }
        // X-AnyLabeling shows a photo as it is stored, and labelme turns it.
        let is_as_stored = file.shapes.iter().any(|shape| shape.kie_linking.is_some());
        let shown = if is_as_stored { Shown::AsStored } else { Shown::Upright };
        Ok(ListedPhoto { path: Some(direct(found)), shown, ..image.into() })
    }
}

/// Without `..`, so that two ways to one photo are seen to be that.
fn direct(path: PathBuf) -> PathBuf {
    let folder = path.parent().filter(|folder| folder.components().any(|part| part == Component::ParentDir));
    let resolved = || Some(folder?.canonicalize().ok()?.join(path.file_name()?));
    resolved().unwrap_or(path)
}

/// Neither tool writes a file for a photo until it is worked on, so such a photo may well show objects.
fn unlabelled(drawings: &[Drawing], files: &[PathBuf]) -> Vec<Problem> {
    let photos = || drawings.iter().filter_map(|drawing| drawing.photo.path.as_deref());
    let folders: BTreeSet<_> = photos().filter_map(Path::parent).collect();
    let known: HashSet<_> = photos().chain(files.iter().map(PathBuf::as_path)).collect();
    let listed = folders.into_iter().flat_map(|folder| children(or_current(folder)).unwrap_or_default());
    let others = listed.filter(|path| is_photo(path) && !known.contains(&**path));
    let others = others.filter(|path| !known.contains(&*path.with_extension("json")));
    others.map(|path| Problem::warning(path.display(), "it has no file of labels", "left out")).collect()
}

impl WrittenShape {
    fn read(self, place: usize) -> Shape {
        let label = self.label.as_ref().map(Scalar::to_string).unwrap_or_default();
        let figure = match NO_OBJECTS.contains(&label.as_str()) {
            true => Figure::Skipped(format!("its label is {label}")),
            false => self.figure().unwrap_or_else(Figure::Faulty),
        };
        let group = self.group_id.filter(|id| *id != Id::Text("".into()));
        Shape { title: format!("number {place}"), class: class_named(&label), group, figure }
    }

    fn figure(&self) -> Result<Figure, String> {
        let points: Vec<_> = self.points.iter().flatten().map(|number| number.0).collect();
        let kind = self.shape_type.as_deref().unwrap_or_default().trim().to_lowercase();
        Ok(match (kind.as_str(), &points[..]) {
            ("polygon" | "", _) => Figure::Polygon(points),
            ("rectangle", &[x1, y1, x2, y2]) => Figure::rectangle([x1, y1, x2, y2], 0.0),
            ("rectangle", &[x1, y1, x2, y2, x3, y3, x4, y4]) => {
                // Scripts list an upright one's corners in any order.
                let [[left, b, c, right], [top, f, g, bottom]] = [[x1, x2, x3, x4], [y1, y2, y3, y4]].map(|mut all| {
                    all.sort_by(f64::total_cmp);
                    all
                });
                match [b, c, f, g] == [left, right, top, bottom] {
                    true => Figure::rectangle([left, top, right, bottom], 0.0),
                    false => Figure::Polygon(points),
                }
            }
            ("rotation" | "oriented_rectangle" | "quadrilateral", _) if points.len() == 8 => Figure::Polygon(points),
            ("circle", &[x, y, rim_x, rim_y]) => Figure::ellipse([x, y], [(rim_x - x).hypot(rim_y - y); 2], 0.0),
            ("mask", &[x1, y1, x2, y2]) => Figure::Painted(self.patch([x1.min(x2), y1.min(y2)])?),
            ("linestrip", _) => Figure::line(points),
            ("rectangle" | "rotation" | "oriented_rectangle" | "quadrilateral" | "circle" | "mask", _) => {
                return Err(format!("a {kind} cannot have {} points", self.points.len()));
            }
            ("point" | "points" | "line" | "cuboid", _) => Figure::without_area(&kind),
            _ => return Err(format!("its shape_type {kind:?} is not known")),
        })
    }

    fn patch(&self, corner: [f64; 2]) -> Result<Patch, String> {
        let text = self.mask.as_deref().ok_or("its shape_type is mask, but it has no mask")?;
        let bytes = decode(text).map_err(|cause| format!("its mask {cause}"))?;
        let picture = PhotoFile::of(Path::new("its mask"), bytes)
            .and_then(|file| file.decode(Orientation::NoTransforms, Contrast::Window { black: 0.0, white: 1.0 }))
            .map_err(|cause| cause.to_string())?;
        let mut counts = vec![0];
        for pixel in picture.rgb().as_chunks::<3>().0 {
            match (*pixel != [0; 3]) == counts.len().is_multiple_of(2) {
                true => counts.last_mut().into_iter().for_each(|count| *count += 1),
                false => counts.push(1),
            }
        }
        Patch::new(corner, picture.size(), counts)
    }
}
