//! Finds the labels and the photos in a folder, as labelling tools and public data sets arrange them.

mod masks;
mod photo_folders;
mod predictions;
mod source;
mod tools;
mod yolo;

use std::path::{Path, PathBuf};

use super::folder::{Split, children, folders_and_files, has_extension, name_of, named};
use super::kind::Kind;
use crate::{Error, Result};
pub(super) use source::{Format, Voc};
pub use source::{Layout, Source};

const FILE_NAMES: [&str; 2] = ["_annotations.coco.json", "annotations.json"];
const NO_LABELS: &str = "it holds no COCO .json file, no labels of YOLO, labelme, CVAT or VIA, no train folder, and no \
    folder of masks beside one of images";

type Find = fn(&Path, Option<&Path>) -> Result<Option<Layout>>;

/// What a folder holds.
struct Contents {
    folders: Vec<PathBuf>,
    files: Vec<PathBuf>,
    has_predictions: bool,
}

impl Contents {
    fn of(folder: &Path) -> Result<Self> {
        let (folders, files) = folders_and_files(folder)?;
        Ok(Self { has_predictions: predictions::are_among(&files), folders, files })
    }
}

impl Layout {
    /// Takes a file of COCO, YOLO, labelme, CVAT or VIA, or a folder: of such files, of `train` and `valid` folders, or
    /// of photos and masks. With `images`, photos are looked for there alone.
    pub fn find(data: impl AsRef<Path>, images: Option<&Path>) -> Result<Self> {
        let data = data.as_ref();
        if let Some(images) = images {
            images.read_dir().map_err(Error::io(images))?;
        }
        if !data.metadata().map_err(Error::io(data))?.is_dir() {
            return Self::of_file(data, images);
        }
        Self::in_folder(data, images)?.ok_or_else(|| Error::Annotations { path: data.into(), cause: NO_LABELS.into() })
    }

    /// A COCO file or a folder of masks comes first: where a tool's own files lie beside it, it was made from them.
    fn in_folder(folder: &Path, images: Option<&Path>) -> Result<Option<Self>> {
        let contents = Contents::of(folder)?;
        let by_names = Self::by_names(folder, &contents, images);
        if matches!(&by_names, Ok(Some(sets)) if sets.train.is_sure() && sets.valid.iter().all(Source::is_sure)) {
            return by_names;
        }
        let Contents { mut folders, files, has_predictions } = contents;
        if has_predictions {
            folders.retain(|inner| !predictions::is_written(inner));
        }
        if let Some(layout) = Self::of_tools(folder, &folders, &files, images)? {
            return Ok(Some(layout));
        }
        // Masks are known only by their names, which must not hide a choice between COCO files.
        let has_coco = files.iter().any(|file| Kind::of(file) == Some(Kind::Coco));
        let masks = if has_coco { None } else { masks::elsewhere(folder, &folders, &files, images)? };
        match (masks, by_names, images) {
            (Some(layout), ..) => Ok(Some(layout)),
            (None, Ok(None), Some(photos)) if masks::holds_lossless(folder) => {
                Ok(Some(Self { train: masks::source(folder, photos, None), valid: None }))
            }
            (None, by_names, _) => by_names,
        }
    }

    /// The JSON file or the masks that the names in a folder point to.
    fn by_names(folder: &Path, contents: &Contents, images: Option<&Path>) -> Result<Option<Self>> {
        let Contents { folders, files, has_predictions } = contents;
        let alone = |train| Ok(Some(Self { train, valid: None }));
        if let Some(file) = named(files, &FILE_NAMES) {
            return alone(Source::of_file(file.clone(), images));
        }
        if *has_predictions {
            return Err(predictions::refusal(folder));
        }
        let in_split: Find = |inner, images| Self::by_names(inner, &Contents::of(inner)?, images);
        let splits = || Self::in_splits(folder, folders, images, in_split);
        if named(folders, Split::Train.names()).is_some()
            && let Some(layout) = splits()?
        {
            return Ok(Some(layout));
        }
        let annotations = named(folders, &["annotations"]).map(|inner| children(inner)).transpose()?;
        let [inside, beside] = [annotations.unwrap_or_default(), files.clone()].map(coco_files);
        if !inside.is_empty() {
            return Self::among(folder, inside, images).map(Some);
        }
        if let Some(layout) = masks::voc(folder, folders, images)? {
            return Ok(Some(layout));
        }
        // Beside a JSON file, a folder of JPEG files is not likely to hold masks.
        if let Some(layout) = masks::beside_photos(folders, images, !beside.is_empty())? {
            return Ok(Some(layout));
        }
        if !beside.is_empty() {
            // Beside two splits that have their own labels, it is some other JSON file.
            let both = splits().ok().flatten().filter(|layout| layout.valid.is_some() && images.is_none());
            return both.map_or_else(|| Self::among(folder, beside, images), Ok).map(Some);
        }
        splits()
    }

    fn in_splits(folder: &Path, folders: &[PathBuf], images: Option<&Path>, find: Find) -> Result<Option<Self>> {
        let Some(train) = Self::split(Split::Train, folder, folders, images, find)? else { return Ok(None) };
        Ok(Some(Self { train, valid: Self::split(Split::Valid, folder, folders, images, find)? }))
    }

    /// The set in the one of `folders` that is named for a split.
    fn split(
        split: Split,
        folder: &Path,
        folders: &[PathBuf],
        images: Option<&Path>,
        find: Find,
    ) -> Result<Option<Source>> {
        let mut found = Vec::new();
        for inner in split.among(folders) {
            let own_images = images.map(|images| images.join(name_of(inner))).filter(|own| own.is_dir());
            found.extend(find(inner, own_images.as_deref().or(images))?.map(|sets| (inner, sets.train)));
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
        let source = |file: &PathBuf| Self::of_file(file, images).map(|layout| layout.train);
        match (&files[..], &with(Split::Train)[..], &with(Split::Valid)[..]) {
            ([only], ..) => Self::of_file(only, images),
            (_, [train], valid @ ([] | [_])) => {
                Ok(Self { train: source(train)?, valid: valid.first().copied().map(source).transpose()? })
            }
            _ => {
                let (count, first, second) = (files.len(), name_of(&files[0]), name_of(&files[1]));
                let kind = if files.iter().all(|file| has_extension(file, &["json"])) { "JSON" } else { "label" };
                let cause =
                    format!("it holds {count} {kind} files, such as {first} and {second}; name the one to read");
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
