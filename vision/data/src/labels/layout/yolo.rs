//! Finds the sets that a YOLO file describes, or that a folder holds without one.

use std::path::{Path, PathBuf};

use super::masks::photos_among;
use super::source::{Format, Layout, Source};
use crate::labels::Problem;
use crate::labels::folder::{
    Split, children, folders_and_files, has_extension, holds, is_photo, name_of, named, only, or_current,
};
use crate::labels::kind::start;
use crate::labels::locate::Locator;
use crate::labels::tools::yolo::{Description, NAME_FILES, Names, Part, Yolo, is_label_file, mirror};
use crate::{Error, Result, file};

const FILE_NAMES: [&str; 4] = ["data.yaml", "data.yml", "dataset.yaml", "dataset.yml"];
/// A YAML file with one of these describes a set.
const KEYS: [&str; 2] = ["names", "nc"];
const DATASETS: &str = "datasets";
/// The folders at the end of a stale path that may still be there.
const MAX_FOLDERS: usize = 8;

/// The one of a folder's files that describes a set, if any does.
pub(super) fn description_among(files: &[PathBuf]) -> Result<Option<&PathBuf>> {
    let describes = |path: &&PathBuf| {
        let is_telling =
            |line: &str| line.split_once(':').is_some_and(|(key, _)| KEYS.contains(&key.trim().trim_matches('"')));
        has_extension(path, &["yaml", "yml"])
            && start(path).is_some_and(|(text, _)| text.split(['\r', '\n']).any(is_telling))
    };
    match (named(files, &FILE_NAMES), &Vec::from_iter(files.iter().filter(describes))[..]) {
        (None, [first, second, ..]) => {
            let cause = format!("{} describes a data set too; name the one to read", name_of(second));
            Err(Error::Annotations { path: (*first).clone(), cause })
        }
        (usual, others) => Ok(usual.or(others.first().copied())),
    }
}

pub(super) fn described(path: &Path, images: Option<&Path>) -> Result<Layout> {
    let mut description = Description::read(path)?;
    let (home, mut warnings) = (path.parent().unwrap_or(Path::new("")), Vec::new());
    if let Some((names, count)) = description.names.as_ref().zip(description.count)
        && names.len() != count
    {
        let cause = format!("its nc is {count}, but it has {} names", names.len());
        warnings.push(Problem::warning(path.display(), cause, "the names count"));
    }
    let names = description.names.take().map_or_else(|| listed_names(home), |names| Ok(Some(names)))?;
    let finder = Finder { roots: roots(home, description.path.as_deref()), images };
    for list in &description.unread_lists {
        let cause = format!("{list} is under neither train nor val");
        warnings.push(Problem::warning(path.display(), cause, "it is not read"));
    }
    let Some((_, train)) = description.splits.pop_first() else {
        // It only names the classes.
        let cause = "it has no key train, to say where the photos are".into();
        let folders = folders_and_files(or_current(home))?.0;
        let found = Layout::in_splits(home, &folders, images, Layout::in_folder)?;
        let found = found.map_or_else(|| undescribed(or_current(home), &folders, images), |found| Ok(Some(found)))?;
        return found.ok_or(Error::Annotations { path: path.into(), cause });
    };
    let source = |places: &[String]| {
        let parts = places.iter().map(|place| finder.part(place)).collect::<Result<_, _>>()?;
        Ok::<_, String>(source(Yolo { parts, names: names.clone() }, images))
    };
    let mut train = source(&train).map_err(|cause| Error::Annotations { path: path.into(), cause })?;
    // Roboflow lists every split, even one that it gave no photos.
    let valid =
        description.splits.get(&Split::Valid).map(|places| source(places)).transpose().unwrap_or_else(|cause| {
            warnings.push(Problem::warning(path.display(), cause, "there is no validation set"));
            None
        });
    if valid.as_ref() == Some(&train) {
        warnings.push(Problem::warning(path.display(), "its val is its train", "there is no validation set"));
    }
    let valid = valid.filter(|valid| *valid != train);
    train.warnings = warnings;
    Ok(Layout { train, valid })
}

/// A list of photos that is named by itself.
pub(super) fn listed(list: &Path, images: Option<&Path>) -> Result<Layout> {
    let home = list.parent().unwrap_or(Path::new(""));
    let parts = vec![Part::List { file: list.into(), roots: vec![home.into()] }];
    Ok(Layout { train: source(Yolo { parts, names: names_near(home)? }, images), valid: None })
}

/// A folder that holds `labels`, or the text files themselves, or the photos that `labels` mirrors.
pub(super) fn undescribed(folder: &Path, folders: &[PathBuf], images: Option<&Path>) -> Result<Option<Layout>> {
    let inner = named(folders, &["labels"]).filter(|labels| holds(labels, 2, is_label_file));
    let mirrored = || mirror(folder).filter(|labels| holds(labels, 1, is_label_file));
    let (photos, labels) = match inner {
        Some(labels) => (images.or_else(|| photos_among(folders, Some(labels))).unwrap_or(folder), labels.clone()),
        None if holds(folder, 0, is_label_file) || images.is_some() && holds(folder, 1, is_label_file) => {
            (images.unwrap_or(folder), folder.into())
        }
        None => match mirrored() {
            Some(labels) => (images.unwrap_or(folder), labels),
            None => return Ok(None),
        },
    };
    if !holds(photos, 3, is_photo) {
        let cause = "it holds YOLO's labels, but no photos; name their folder with --images".into();
        return Err(Error::Annotations { path: folder.into(), cause });
    }
    let names = names_near(&labels)?;
    let source = |photos: &Path, labels: &Path, is_shared| {
        let parts = vec![Part::Folder { photos: photos.into(), labels: labels.into(), is_shared }];
        source(Yolo { parts, names: names.clone() }, images)
    };
    let (inner_photos, inner_labels) = (folders_and_files(photos)?.0, folders_and_files(&labels)?.0);
    let of_split = |split: Split| {
        let (own_photos, own_labels) = (only(split.among(&inner_photos)), only(split.among(&inner_labels))?);
        Some(source(own_photos.map_or(photos, PathBuf::as_path), own_labels, own_photos.is_none()))
    };
    Ok(Some(match of_split(Split::Train) {
        Some(train) => Layout { train, valid: of_split(Split::Valid) },
        None => Layout { train: source(photos, &labels, false), valid: None },
    }))
}

/// From the nearest file that has them: in the folder, beside it, or above its split.
fn names_near(folder: &Path) -> Result<Option<Names>> {
    let folder = or_current(folder).canonicalize().map_err(Error::io(folder))?;
    let is_split = folder.ancestors().take(2).any(|folder| Split::of(folder).is_some());
    for folder in folder.ancestors().take(2 + usize::from(is_split)) {
        let files = children(folder).unwrap_or_default();
        let description = description_among(&files)?.map(|path| Description::read(path)).transpose()?;
        let names = description.and_then(|description| description.names);
        if let names @ Some(_) = names.map_or_else(|| listed_names(folder), |names| Ok(Some(names)))? {
            return Ok(names);
        }
    }
    Ok(None)
}

fn listed_names(folder: &Path) -> Result<Option<Names>> {
    let files = children(or_current(folder)).unwrap_or_default();
    named(&files, &NAME_FILES).map(|path| Ok(file::read_lines(path)?.into_iter().enumerate().collect())).transpose()
}

fn source(yolo: Yolo, images: Option<&Path>) -> Source {
    let (mut labels, mut folders) = (None, Vec::new());
    for part in &yolo.parts {
        match part {
            Part::Folder { labels: own, .. } => _ = labels.get_or_insert(own.clone()),
            Part::List { file, roots } => {
                labels.get_or_insert(file.clone());
                let subset = file.file_stem().unwrap_or_default();
                let homes = file.parent().map(Path::to_owned).into_iter().chain(roots.iter().cloned());
                let inner = roots.iter().flat_map(|root| [root.join("images").join(subset), root.join("images")]);
                match images {
                    Some(images) => folders.extend([images.join(subset), images.into()]),
                    None => folders.extend(homes.chain(inner)),
                }
            }
        }
    }
    Source::new(labels.unwrap_or_default(), Format::Yolo(yolo), folders)
}

/// The folders from which a file's paths may count. Its `path` is often that of another machine.
fn roots(home: &Path, stated: Option<&str>) -> Vec<PathBuf> {
    let stated = stated.unwrap_or_default().trim().replace('\\', "/");
    let mut roots = vec![home.join(&stated).components().collect(), home.to_owned()];
    roots.extend(endings(&stated).iter().map(|ending| home.join(ending)));
    // YOLO counts a relative one from where it is run, or from its folder `datasets`.
    if !endings(&stated).is_empty() {
        let bases = [PathBuf::new(), home.join(DATASETS), home.join("..").join(DATASETS), DATASETS.into()];
        roots.extend(bases.map(|base| base.join(&stated)));
    }
    roots.retain(|root| or_current(root).is_dir());
    roots
}

/// A path without its leading folders, longest first. A split's folder is never dropped: the rest would be another's.
fn endings(path: &str) -> Vec<String> {
    let parts: Vec<_> = path.split('/').filter(|part| !["", ".", ".."].contains(part)).collect();
    // A project may have `train` or `test` in its name, but hardly `val`.
    let is_split = |part: &&str| Split::named(part).or(Split::of(Path::new(part)).filter(|&own| own == Split::Valid));
    let end = parts.iter().rposition(|part| is_split(part).is_some()).map_or(parts.len(), |split| split + 1);
    (end.saturating_sub(MAX_FOLDERS)..end).map(|start| parts[start..].join("/")).collect()
}

struct Finder<'a> {
    roots: Vec<PathBuf>,
    images: Option<&'a Path>,
}

impl Finder<'_> {
    fn find(&self, place: &str) -> Option<PathBuf> {
        // Roboflow's `../train/images` is inside the export, whatever else lies beside that.
        let mut names = place.strip_prefix("../").into_iter().chain([place]).map(String::from).chain(endings(place));
        let locator = Locator::new(&[]);
        let within = |name: String| {
            let mut paths = self.roots.iter().filter_map(|root| locator.respell(root, &name));
            paths.find(|path| path.exists()).map(|path| path.components().collect())
        };
        names.find_map(within)
    }

    fn part(&self, written: &str) -> Result<Part, String> {
        let place = written.replace('\\', "/");
        let found = self.find(&place);
        if let Some(file) = found.clone().filter(|path| path.is_file()) {
            return Ok(Part::List { file, roots: self.roots.clone() });
        }
        let respelled = |path: PathBuf| Locator::new(&[]).respell(Path::new(""), path.to_str()?);
        let mirrored = match &found {
            Some(photos) => mirror(photos).and_then(respelled).filter(|labels| labels.is_dir()),
            None => mirror(Path::new(&place)).and_then(|labels| self.find(labels.to_str()?)),
        };
        match (self.images, mirrored.clone().or(found.clone()), found) {
            (None, Some(labels), Some(photos)) => Ok(Part::Folder { photos, labels, is_shared: false }),
            (Some(images), Some(labels), _) => {
                let split = place.split('/').rfind(|part| Split::named(part).is_some());
                let inner = endings(&place).into_iter().chain(split.map(String::from)).map(|name| images.join(name));
                let own = inner.into_iter().find(|folder| folder.is_dir());
                let is_shared = own.is_none() && split.is_some();
                Ok(Part::Folder { photos: own.unwrap_or_else(|| images.into()), labels, is_shared })
            }
            _ if mirrored.is_some() => {
                Err(format!("the photos of {written:?} are missing; name their folder with --images"))
            }
            _ => {
                let root = self.roots.first().map_or(Path::new("."), |root| or_current(root));
                Err(format!("{written:?} is missing from {}", root.display()))
            }
        }
    }
}
