//! Finds the labels and the photos in a folder, as labelling tools and public data sets arrange them.

mod masks;
mod photo_folders;
mod source;

use std::path::{Path, PathBuf};

use super::folder::{Split, children, has_extension, name_of, named};
use crate::{Error, Result};
pub(super) use source::{Format, Voc};
pub use source::{Layout, Source};

const FILE_NAMES: [&str; 2] = ["_annotations.coco.json", "annotations.json"];

impl Layout {
    /// Takes a COCO file, or a folder: of COCO files, of `train` and `valid` folders, of photos beside masks, or in
    /// Pascal VOC's layout. With `images`, photos are looked for there alone.
    pub fn find(data: impl AsRef<Path>, images: Option<&Path>) -> Result<Self> {
        let data = data.as_ref();
        if let Some(images) = images {
            images.read_dir().map_err(Error::io(images))?;
        }
        if !data.metadata().map_err(Error::io(data))?.is_dir() {
            return Ok(Self { train: Source::coco(data.into(), images), valid: None });
        }
        Self::in_folder(data, images)?.ok_or_else(|| Error::Annotations {
            path: data.into(),
            cause: "it holds no COCO .json file, no train folder, and no folder of masks beside one of images".into(),
        })
    }

    fn in_folder(folder: &Path, images: Option<&Path>) -> Result<Option<Self>> {
        let (folders, files): (Vec<_>, Vec<_>) = children(folder)?.into_iter().partition(|path| path.is_dir());
        let alone = |train| Ok(Some(Self { train, valid: None }));
        if let Some(file) = named(&files, &FILE_NAMES) {
            return alone(Source::coco(file.clone(), images));
        }
        let splits = || -> Result<_> {
            let Some(train) = Self::split(Split::Train, folder, &folders, images)? else { return Ok(None) };
            Ok(Some(Self { train, valid: Self::split(Split::Valid, folder, &folders, images)? }))
        };
        if named(&folders, Split::Train.names()).is_some()
            && let Some(layout) = splits()?
        {
            return Ok(Some(layout));
        }
        let annotations = named(&folders, &["annotations"]).map(|inner| children(inner)).transpose()?;
        let [inside, beside] = [annotations.unwrap_or_default(), files.clone()].map(coco_files);
        if !inside.is_empty() {
            return Self::among(folder, inside, images).map(Some);
        }
        if let Some(layout) = masks::voc(folder, &folders, images)? {
            return Ok(Some(layout));
        }
        // Beside a JSON file, a folder of JPEG files is not likely to hold masks.
        if let Some(layout) = masks::beside_photos(&folders, images, !beside.is_empty())? {
            return Ok(Some(layout));
        }
        if !beside.is_empty() {
            // Beside two splits that have their own labels, it is some other JSON file.
            let both = splits().ok().flatten().filter(|layout| layout.valid.is_some() && images.is_none());
            return both.map_or_else(|| Self::among(folder, beside, images), Ok).map(Some);
        }
        match (splits()?, images) {
            (None, Some(photos)) if masks::holds_png(folder) => alone(masks::source(folder, photos, None)),
            (layout, _) => Ok(layout),
        }
    }

    /// The set in the one of `folders` that is named for a split.
    fn split(split: Split, folder: &Path, folders: &[PathBuf], images: Option<&Path>) -> Result<Option<Source>> {
        let mut found = Vec::new();
        for inner in split.among(folders) {
            let own_images = images.map(|images| images.join(name_of(inner))).filter(|own| own.is_dir());
            found.extend(Self::in_folder(inner, own_images.as_deref().or(images))?.map(|sets| (inner, sets.train)));
        }
        if let [(first, _), (second, _), ..] = found[..] {
            let (first, second) = (name_of(first), name_of(second));
            let cause =
                format!("{first} and {second} are named for one split; name the training set, and give --valid");
            return Err(Error::Annotations { path: folder.into(), cause });
        }
        Ok(found.pop().map(|(_, source)| source))
    }

    /// Tells the training file from the validation file by their names.
    fn among(folder: &Path, files: Vec<PathBuf>, images: Option<&Path>) -> Result<Self> {
        let with = |split: Split| files.iter().filter(|file| split.is_in(file)).collect::<Vec<_>>();
        let source = |file: &PathBuf| Source::coco(file.clone(), images);
        match (&files[..], &with(Split::Train)[..], &with(Split::Valid)[..]) {
            ([only], ..) => Ok(Self { train: source(only), valid: None }),
            (_, [train], valid @ ([] | [_])) => {
                Ok(Self { train: source(train), valid: valid.first().copied().map(source) })
            }
            _ => {
                let (count, first, second) = (files.len(), name_of(&files[0]), name_of(&files[1]));
                let cause =
                    format!("it holds {count} JSON files, such as {first} and {second}; name the one in COCO's format");
                Err(Error::Annotations { path: folder.into(), cause })
            }
        }
    }
}

/// COCO keeps captions and keypoints beside its instances.
fn coco_files(mut files: Vec<PathBuf>) -> Vec<PathBuf> {
    files.retain(|file| has_extension(file, &["json"]));
    let is_instances = |file: &PathBuf| name_of(file).starts_with("instances_");
    if files.iter().any(is_instances) {
        files.retain(is_instances);
    }
    files
}
