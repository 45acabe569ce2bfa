//! Finds the labels and the photos in a folder, as labelling tools and public data sets arrange them.

use std::path::{Path, PathBuf};

use crate::{Error, Result};

const FILE_NAMES: [&str; 2] = ["_annotations.coco.json", "annotations.json"];
const TRAIN_NAMES: [&str; 2] = ["train", "training"];
const VALID_NAMES: [&str; 3] = ["valid", "val", "validation"];
const MASK_WORDS: [&str; 4] = ["mask", "segmentationobject", "instance", "label"];
const PHOTO_WORDS: [&str; 3] = ["image", "photo", "img"];

/// Where one set of labelled photos is. [`Source::check`] reads it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    pub(super) labels: PathBuf,
    pub(super) holds_id_masks: bool,
    /// The folders in which its photos may be.
    pub(super) photo_folders: Vec<PathBuf>,
}

impl Source {
    /// The annotation file, or the folder of masks.
    pub fn path(&self) -> &Path {
        &self.labels
    }

    fn coco(file: PathBuf, images: Option<&Path>) -> Self {
        let beside = file.parent().unwrap_or(Path::new(""));
        let stem = file.file_stem().unwrap_or_default().to_string_lossy();
        let split = stem.strip_prefix("instances_").unwrap_or(&stem);
        let mut photo_folders = Vec::new();
        if let Some(images) = images {
            photo_folders.extend([images.join(split), images.join(name_of(beside)), images.into()]);
        } else {
            photo_folders.extend([beside.join(split), beside.join("images").join(split)]);
            photo_folders.extend([beside.into(), beside.join("images")]);
            // COCO and CVAT keep `annotations/instances_SPLIT.json` apart from the photos.
            if split != stem || name_of(beside).eq_ignore_ascii_case("annotations") {
                let root = beside.join("..");
                photo_folders.extend([root.join(split), root.join("images").join(split), root.join("images"), root]);
            }
        }
        photo_folders.retain(|folder| Path::new(".").join(folder).is_dir());
        photo_folders.dedup();
        Self { labels: file, holds_id_masks: false, photo_folders }
    }

    fn id_masks(masks: PathBuf, photos: PathBuf) -> Self {
        Self { labels: masks, holds_id_masks: true, photo_folders: vec![photos] }
    }
}

/// The sets that a path holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layout {
    /// The training set, or the only set.
    pub train: Source,
    /// The validation set, if there is one.
    pub valid: Option<Source>,
}

impl Layout {
    /// Takes a COCO file, or a folder of COCO files, of `train` and `valid` folders, or of photos beside masks.
    /// With `images`, photos are looked for there alone.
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
        let nested = |names: &[&str]| -> Result<Option<Source>> {
            let Some(inner) = named(&folders, names) else { return Ok(None) };
            let own_images = images.map(|images| images.join(name_of(inner))).filter(|own| own.is_dir());
            Ok(Self::in_folder(inner, own_images.as_deref().or(images))?.map(|layout| layout.train))
        };
        if let Some(train) = nested(&TRAIN_NAMES)? {
            return Ok(Some(Self { train, valid: nested(&VALID_NAMES)? }));
        }
        let annotations = named(&folders, &["annotations"]).map(|inner| children(inner)).transpose()?;
        let [inside, beside] = [annotations.unwrap_or_default(), files.clone()].map(coco_files);
        if !inside.is_empty() {
            return Self::among(folder, inside, images).map(Some);
        }
        let masks = mentioning(&folders, &MASK_WORDS).filter(|masks| holds_png(masks));
        let others: Vec<_> = folders.iter().filter(|&other| Some(other) != masks).cloned().collect();
        let photos = images.map(Path::to_path_buf).or_else(|| mentioning(&others, &PHOTO_WORDS).cloned());
        match (masks, photos) {
            (Some(masks), Some(photos)) => {
                let split = |names: &[&str]| -> Result<Option<Source>> {
                    let [masks, photos] = [children(masks)?, children(&photos)?].map(|all| named(&all, names).cloned());
                    Ok(masks.zip(photos).map(|(masks, photos)| Source::id_masks(masks, photos)))
                };
                match split(&TRAIN_NAMES)? {
                    Some(train) => Ok(Some(Self { train, valid: split(&VALID_NAMES)? })),
                    None => alone(Source::id_masks(masks.clone(), photos)),
                }
            }
            _ if !beside.is_empty() => Self::among(folder, beside, images).map(Some),
            (None, Some(photos)) if images.is_some() && holds_png(folder) => {
                alone(Source::id_masks(folder.into(), photos))
            }
            _ => Ok(None),
        }
    }

    /// Tells the training file from the validation file by their names.
    fn among(folder: &Path, files: Vec<PathBuf>, images: Option<&Path>) -> Result<Self> {
        let with = |names: &[&str]| {
            let says = |file: &&PathBuf| {
                name_of(file).to_lowercase().split(|c: char| !c.is_alphabetic()).any(|word| names.contains(&word))
            };
            files.iter().filter(says).collect::<Vec<_>>()
        };
        let source = |file: &PathBuf| Source::coco(file.clone(), images);
        match (&files[..], &with(&TRAIN_NAMES)[..], &with(&VALID_NAMES)[..]) {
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

/// Itself, or in a folder for a class or a split.
fn holds_png(folder: &Path) -> bool {
    let inside = |folder: &Path| children(folder).unwrap_or_default();
    let is_png = |path: &PathBuf| has_extension(path, &["png"]);
    let nested = |path: &PathBuf| inside(path).iter().any(|path| is_png(path) || inside(path).iter().any(is_png));
    inside(folder).iter().any(|path| is_png(path) || nested(path))
}

fn named<'a>(paths: &'a [PathBuf], names: &[&str]) -> Option<&'a PathBuf> {
    names.iter().find_map(|name| paths.iter().find(|path| name_of(path).eq_ignore_ascii_case(name)))
}

fn mentioning<'a>(paths: &'a [PathBuf], words: &[&str]) -> Option<&'a PathBuf> {
    words.iter().find_map(|word| paths.iter().find(|path| name_of(path).to_lowercase().contains(word)))
}

/// In order, and without hidden files such as the `._` twins that macOS leaves.
pub(super) fn children(folder: &Path) -> Result<Vec<PathBuf>> {
    let list = || folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>();
    let mut paths = list().map_err(Error::io(folder))?;
    paths.retain(|path| !name_of(path).starts_with('.'));
    paths.sort();
    Ok(paths)
}

pub(super) fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

pub(super) fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|own| extensions.iter().any(|extension| own.eq_ignore_ascii_case(extension)))
}
