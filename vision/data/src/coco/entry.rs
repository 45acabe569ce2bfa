//! One photo of a COCO data set: where its file is, which way up its labels are, and its objects.

use std::path::{Path, PathBuf};

use image::metadata::Orientation;

use super::json::{Annotation, Image};
use super::object::Object;
use crate::photo::PhotoFile;
use crate::{Error, Photo, Result, Truth};

const MAX_OBJECTS: usize = 100_000;
const MAX_MASK_BYTES: usize = 1 << 30;

pub(super) struct Entry {
    pub(super) path: PathBuf,
    size: [usize; 2],
    orientation: Orientation,
    pub(super) objects: Vec<Object>,
}

/// An annotation with its place in the file, counted from 1, and the index of its category.
pub(super) type Placed = (usize, u32, Annotation);

impl Entry {
    /// Checks the photo's header and draws each mask once. Returns the problems that it worked round as well.
    pub(super) fn read(file: &Path, image: &Image, annotations: Vec<Placed>) -> Result<(Self, Vec<String>)> {
        let name = &image.file_name;
        let refuse = |cause: String| Error::Annotations { path: file.into(), cause };
        if annotations.len() > MAX_OBJECTS {
            let count = annotations.len();
            return Err(refuse(format!("{name} has {count} objects, past the limit of {MAX_OBJECTS} in a photo")));
        }
        let path = locate(file, name).map_err(refuse)?;
        let mut problems = Vec::new();
        let (size, orientation) = orient(&PhotoFile::open(&path)?, image, &mut problems).map_err(refuse)?;
        let (mut objects, mut mask_bytes) = (Vec::new(), 0);
        for (place, category, annotation) in annotations {
            let title = format!("{} of {name}", title(&annotation, place));
            let read = Object::read(annotation, category, size, |note| problems.push(format!("{title}: {note}")));
            if let Some((object, mask)) = read.map_err(|cause| refuse(format!("{title}: {cause}")))? {
                mask_bytes += size_of_val(mask.bits());
                objects.push(object);
            }
            if mask_bytes > MAX_MASK_BYTES {
                let limit = MAX_MASK_BYTES >> 30;
                return Err(refuse(format!("the masks of {name} are past the limit of {limit} GiB in a photo")));
            }
        }
        Ok((Self { path, size, orientation, objects }, problems))
    }

    pub(super) fn photo(&self) -> Result<Photo> {
        let photo = PhotoFile::open(&self.path)?.decode(self.orientation)?;
        if photo.size() != self.size {
            let cause = "its size has changed since the data set was opened".into();
            return Err(Error::Photo { name: photo.name().into(), cause });
        }
        Ok(photo)
    }

    pub(super) fn truth(&self, with_crowds: bool) -> Result<Truth> {
        let mut truth = Truth::new(self.path.display().to_string(), self.size, Default::default());
        for object in self.objects.iter().filter(|object| with_crowds || !object.crowd) {
            let target = if object.crowd { &mut truth.crowds } else { &mut truth.objects };
            target.push(object.bbox, object.class, object.outline.mask(self.size)?);
        }
        Ok(truth)
    }
}

/// How messages name an annotation.
pub(super) fn title(annotation: &Annotation, place: usize) -> String {
    annotation.id.as_ref().map_or_else(|| format!("annotation number {place}"), |id| format!("annotation {id}"))
}

/// Looks for the name as written, and then for its last part: tools leave the paths of their own machine in it.
fn locate(file: &Path, file_name: &str) -> Result<PathBuf, String> {
    let beside = file.parent().unwrap_or(Path::new(""));
    let stem = file.file_stem().unwrap_or_default().to_string_lossy();
    let mut folders = vec![beside.to_path_buf(), beside.join("images")];
    // COCO and CVAT keep `annotations/instances_SPLIT.json` apart from the photos.
    if let Some(split) = stem.strip_prefix("instances_") {
        let root = beside.join("..");
        folders.extend([root.join(split), root.join("images").join(split), root.join("images")]);
    }
    let written = file_name.replace('\\', "/");
    let last_part = written.rsplit('/').next().unwrap_or_default();
    let mut candidates = [&written, last_part].into_iter().flat_map(|name| folders.iter().map(move |at| at.join(name)));
    candidates.find(|path| path.is_file()).ok_or_else(|| {
        let folders: Vec<_> = folders.iter().map(|folder| Path::new(".").join(folder).display().to_string()).collect();
        format!("the photo {file_name} is missing; it is not in {}", folders.join(" or "))
    })
}

/// Some tools label a photo upright and others as it is stored. The stated size tells which, where it can.
fn orient(photo: &PhotoFile, image: &Image, problems: &mut Vec<String>) -> Result<([usize; 2], Orientation), String> {
    let (name, upright) = (&image.file_name, photo.upright_size());
    let stated = [image.width, image.height].map(|side| side.map(|side| side.0).filter(|&side| side != 0.0));
    let fits = |size: [usize; 2]| (0..2).all(|axis| stated[axis].is_none_or(|side| side == size[axis] as f64));
    match (fits(upright), fits(photo.stored_size)) {
        (true, either) => {
            if either && photo.orientation != Orientation::NoTransforms {
                problems.push(format!(
                    "{name}: its size does not tell whether its labels follow its EXIF orientation; it is turned upright"
                ));
            }
            Ok((upright, photo.orientation))
        }
        (false, true) => {
            problems.push(format!("{name}: its labels do not follow its EXIF orientation; it is used as stored"));
            Ok((photo.stored_size, Orientation::NoTransforms))
        }
        (false, false) => {
            let ([width, height], [wide, high]) = (upright, stated.map(Option::unwrap_or_default));
            Err(format!("the photo {name} is {width}x{height}, but its labels are for {wide}x{high}"))
        }
    }
}
