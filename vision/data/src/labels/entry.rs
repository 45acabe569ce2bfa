//! One photo of a data set: where its file is, which way up its labels are, and its objects.

use std::collections::BTreeSet;
use std::path::PathBuf;

use image::metadata::Orientation;

use super::json::Image;
use super::listing::{ListedAnnotation, ListedPhoto, Shown};
use super::locate::Locator;
use super::object::Object;
use super::{Problem, photo_file};
use crate::photo::{Header, Pages, check_size};
use crate::{Contrast, Error, Photo, Result, Truth};

const MAX_OBJECTS: usize = 100_000;
const MAX_MASK_BYTES: usize = 1 << 30;

pub(super) struct Entry {
    /// As the labels give it.
    pub(super) name: String,
    /// Empty if the photo was refused.
    pub(super) path: PathBuf,
    pub(super) size: [usize; 2],
    orientation: Orientation,
    pub(super) is_deep: bool,
    pub(super) objects: Vec<Object>,
}

impl Entry {
    /// Checks the photo and draws each mask once. The objects of a refused photo are checked against its stated size.
    pub(super) fn read(
        listed: ListedPhoto,
        locator: &Locator,
        decode: bool,
        contrast: Option<Contrast>,
    ) -> (Self, Vec<Problem>) {
        let mut problems = Vec::new();
        let (path, size, orientation, is_deep) = open(&listed, locator, decode, contrast, &mut problems)
            .unwrap_or_else(|refusal| {
                problems.push(refusal);
                (PathBuf::new(), listed.image.stated_size().unwrap_or_default(), Orientation::NoTransforms, false)
            });
        let ListedPhoto { image, annotations, .. } = listed;
        let mut entry = Self { name: image.file_name, path, size, orientation, is_deep, objects: Vec::new() };
        if check_size(size).is_ok()
            && let Err(cause) = entry.read_objects(annotations, &mut problems)
        {
            problems.push(Problem::refusal(&entry.name, cause));
        }
        (entry, problems)
    }

    fn read_objects(&mut self, annotations: Vec<ListedAnnotation>, problems: &mut Vec<Problem>) -> Result<(), String> {
        let mut budget = MaskBudget::new(annotations.len())?;
        self.objects.reserve_exact(annotations.len());
        for mut placed in annotations {
            let (outline, name) = (placed.annotation.segmentation.take(), &self.name);
            let note = |cause, action: &str| problems.push(Problem::warning(name, cause, action).of(placed.title()));
            match Object::read(&placed, outline, self.size, note) {
                Ok(Some((object, window))) => {
                    budget.spend(window)?;
                    self.objects.push(object);
                }
                Ok(None) => {}
                Err(cause) => problems.push(Problem::refusal(name, cause).of(placed.title())),
            }
        }
        Ok(())
    }

    /// The indices of the classes of its objects.
    pub(super) fn classes(&self) -> BTreeSet<usize> {
        self.objects.iter().filter(|object| !object.crowd).map(|object| object.class as usize - 1).collect()
    }

    pub(super) fn photo(&self, contrast: Contrast) -> Result<Photo> {
        let photo = photo_file::open(&self.path)?.decode(self.orientation, contrast)?;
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
            target.push(object.bbox, object.class, object.outline.mask(self.size).map_err(Error::Mask)?);
            truth.areas.extend((!object.crowd).then_some(object.area));
        }
        Ok(truth)
    }
}

/// The bytes that the masks of one photo may still take.
pub(super) struct MaskBudget(usize);

impl MaskBudget {
    pub(super) fn new(objects: usize) -> Result<Self, String> {
        if objects > MAX_OBJECTS {
            return Err(format!("its {objects} objects are past the limit of {MAX_OBJECTS} in a photo"));
        }
        Ok(Self(MAX_MASK_BYTES))
    }

    pub(super) fn spend(&mut self, [_, _, width, height]: [usize; 4]) -> Result<(), String> {
        let past = || format!("its masks are past the limit of {} GiB in a photo", MAX_MASK_BYTES >> 30);
        self.0.checked_sub(width * height / 8).map(|left| self.0 = left).ok_or_else(past)
    }
}

fn open(
    ListedPhoto { image, path, shown, .. }: &ListedPhoto,
    locator: &Locator,
    decode: bool,
    contrast: Option<Contrast>,
    problems: &mut Vec<Problem>,
) -> Result<(PathBuf, [usize; 2], Orientation, bool), Problem> {
    let refuse = |cause: String| Problem::refusal(&image.file_name, cause);
    if image.file_name.is_empty() {
        return Err(Problem::refusal(format!("the image with the id {}", image.id), "it has no file_name or coco_url"));
    }
    let path = path.clone().map_or_else(|| locator.locate(&image.file_name), Ok).map_err(refuse)?;
    let photo = decode.then(|| photo_file::open(&path)).transpose()?;
    let header = photo.as_ref().map_or_else(|| photo_file::header(&path), |photo| Ok(photo.header))?;
    let (size, orientation) = orient(header, image, *shown, problems).map_err(refuse)?;
    header.pages.check(contrast).map_err(refuse)?;
    if let Pages::Pictures(count) | Pages::Stack(count) = header.pages {
        problems.push(Problem::warning(&image.file_name, format!("it has {count} pages"), "the first is used"));
    }
    if let Some(photo) = photo {
        photo.pixels(contrast)?;
    }
    Ok((path, size, orientation, header.is_deep))
}

/// Some tools label a photo upright and others as it is stored. The stated size tells which, or else the tool.
fn orient(
    photo: Header,
    image: &Image,
    shown: Shown,
    problems: &mut Vec<Problem>,
) -> Result<([usize; 2], Orientation), String> {
    let (upright, stated) = (photo.upright_size(), image.stated_sides());
    let is_turned = photo.orientation != Orientation::NoTransforms;
    let mut warn = |cause: &str, action| problems.push(Problem::warning(&image.file_name, cause, action));
    match (image.fits(upright), image.fits(photo.stored_size)) {
        (true, true) if is_turned && shown == Shown::AsStored => {
            warn("the tool that labelled it does not follow its EXIF orientation", "it is used as stored");
            Ok((photo.stored_size, Orientation::NoTransforms))
        }
        (true, either) => {
            if either && is_turned && shown == Shown::Unknown {
                warn("its size does not tell whether its labels follow its EXIF orientation", "it is turned upright");
            }
            Ok((upright, photo.orientation))
        }
        (false, true) => {
            warn("its labels do not follow its EXIF orientation", "it is used as stored");
            Ok((photo.stored_size, Orientation::NoTransforms))
        }
        (false, false) => {
            let ([width, height], [wide, high]) = (upright, stated.map(Option::unwrap_or_default));
            Err(format!("the photo is {width}x{height}, but its labels are for {wide}x{high}"))
        }
    }
}
