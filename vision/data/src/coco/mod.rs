//! Data sets in COCO's instance format.

mod entry;
mod json;
mod object;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use crate::{Dataset, Error, Result, Sample, Truth};
use entry::{Entry, Placed};
use json::Id;

const FILE_NAMES: [&str; 2] = ["_annotations.coco.json", "annotations.json"];
const MAX_FILE_BYTES: u64 = 4 << 30;

/// Photos on disk with COCO annotations: polygons, run lengths and crowd regions.
///
/// Opening checks every annotation and every photo's header. A quirk that leaves the meaning clear is worked round and
/// listed in [`CocoDataset::problems`]; what would train on wrong labels is an error.
pub struct CocoDataset {
    entries: Vec<Entry>,
    classes: Vec<String>,
    problems: Vec<String>,
}

impl CocoDataset {
    /// Opens an annotation file, or a folder that holds `_annotations.coco.json` or `annotations.json`.
    /// The classes are the categories that have objects, in the order of their ids.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::read(path.as_ref(), None)
    }

    /// Opens a data set under the classes of another, as a validation set must be.
    pub fn open_like(path: impl AsRef<Path>, other: &dyn Dataset) -> Result<Self> {
        Self::open_with_classes(path, other.classes())
    }

    /// Opens a data set under the given classes, such as a trained model's. Categories are matched to them by name,
    /// and the objects of any other category are left out and listed in [`CocoDataset::problems`].
    pub fn open_with_classes(path: impl AsRef<Path>, classes: &[String]) -> Result<Self> {
        Self::read(path.as_ref(), Some(classes))
    }

    /// What was mended or left out. Each line names the annotation, photo or class, the cause, and what was done.
    pub fn problems(&self) -> &[String] {
        &self.problems
    }

    /// Decodes every photo, in parallel, to find damage that lies past the header.
    pub fn check_photos(&self) -> Result<()> {
        self.entries.par_iter().find_map_first(|entry| entry.photo().err()).map_or(Ok(()), Err)
    }

    fn read(path: &Path, classes: Option<&[String]>) -> Result<Self> {
        let path = &annotation_file(path)?;
        let refuse = |cause: String| Error::Annotations { path: path.clone(), cause };
        let file = json::File::parse(&crate::file::read(path, MAX_FILE_BYTES)?).map_err(refuse)?;
        let categories = sorted_categories(file.categories).map_err(refuse)?;
        let annotations = group_by_photo(file.annotations, &file.images, &categories).map_err(refuse)?;
        let stated: usize = annotations.iter().map(Vec::len).sum();
        let read: Vec<_> =
            file.images.par_iter().zip(annotations).map(|(image, own)| Entry::read(path, image, own)).collect();
        let (entries, problems): (Vec<_>, Vec<_>) = read.into_iter().collect::<Result<_>>()?;
        check_distinct(&entries, &file.images).map_err(refuse)?;

        let mut dataset = Self { entries, classes: Vec::new(), problems: problems.concat() };
        let mut counts = vec![0; categories.len()];
        let objects = || dataset.entries.iter().flat_map(|entry| &entry.objects);
        objects().filter(|object| !object.crowd).for_each(|object| counts[object.class as usize] += 1);
        if counts.iter().all(|&count| count == 0) {
            return Err(refuse(match (objects().next(), dataset.problems.last()) {
                (Some(_), _) => "every object is a crowd region (iscrowd is 1), and those are not trained on".into(),
                (None, Some(last)) if stated > 0 => format!("no annotation has a mask; for one, {last}"),
                (None, _) => "it has no annotations".into(),
            }));
        }
        dataset.label(&categories, &counts, classes).map_err(refuse)?;
        Ok(dataset)
    }

    /// Settles the classes, and turns each object's category into its label. `counts` holds each category's objects.
    fn label(&mut self, categories: &[(Id, String)], counts: &[usize], given: Option<&[String]>) -> Result<(), String> {
        let mut first_ids = HashMap::new();
        let used = || categories.iter().zip(counts).filter(|(_, count)| **count > 0);
        for ((id, name), _) in used() {
            match *first_ids.entry(name).or_insert(id) {
                first if first == id => self.classes.push(name.clone()),
                first => self.problems.push(format!("categories {first} and {id} are both named {name:?}; merged")),
            }
        }
        if let Some(given) = given {
            let own = std::mem::replace(&mut self.classes, given.to_vec());
            if !given.iter().any(|name| first_ids.contains_key(name)) {
                return Err(format!("its classes {own:?} hold none of the expected {given:?}"));
            }
        }
        let labels: HashMap<&String, u32> = self.classes.iter().zip(1..).collect();
        for ((_, name), count) in used().filter(|((_, name), _)| !labels.contains_key(name)) {
            self.problems
                .push(format!("{name:?} is not one of the expected classes; its {count} objects are left out"));
        }
        for entry in &mut self.entries {
            entry.objects.retain_mut(|object| {
                labels.get(&categories[object.class as usize].1).map(|&label| object.class = label).is_some()
            });
        }
        Ok(())
    }
}

impl Dataset for CocoDataset {
    fn len(&self) -> usize {
        self.entries.len()
    }

    fn get(&self, index: usize) -> Result<Sample> {
        let entry = &self.entries[index];
        Ok(Sample { photo: entry.photo()?, target: entry.truth(false)?.objects })
    }

    fn classes(&self) -> &[String] {
        &self.classes
    }

    fn truth(&self, index: usize) -> Result<Truth> {
        self.entries[index].truth(true)
    }
}

impl fmt::Debug for CocoDataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CocoDataset").field("len", &self.len()).field("classes", &self.classes).finish_non_exhaustive()
    }
}

fn annotation_file(path: &Path) -> Result<PathBuf> {
    if !path.is_dir() {
        return Ok(path.into());
    }
    FILE_NAMES.iter().map(|name| path.join(name)).find(|file| file.exists()).ok_or_else(|| Error::Annotations {
        path: path.into(),
        cause: format!("it holds no {}; name the annotation file or its folder", FILE_NAMES.join(" or ")),
    })
}

fn sorted_categories(categories: Vec<json::Category>) -> Result<Vec<(Id, String)>, String> {
    let mut names = BTreeMap::new();
    for json::Category { id, name } in categories {
        let name = name.to_string().trim().to_owned();
        if let Some(other) = names.insert(id.clone(), name.clone()).filter(|other| *other != name) {
            return Err(format!("the categories {other:?} and {name:?} share the id {id}"));
        }
    }
    Ok(names.into_iter().collect())
}

fn group_by_photo(
    annotations: Vec<json::Annotation>,
    images: &[json::Image],
    categories: &[(Id, String)],
) -> Result<Vec<Vec<Placed>>, String> {
    let mut indices = HashMap::new();
    for (index, image) in images.iter().enumerate() {
        if let Some(other) = indices.insert(&image.id, index) {
            let (first, second) = (&images[other].file_name, &image.file_name);
            return Err(format!("the photos {first} and {second} share the id {}", image.id));
        }
    }
    let mut groups: Vec<Vec<Placed>> = images.iter().map(|_| Vec::new()).collect();
    for (place, annotation) in (1..).zip(annotations) {
        let unlisted = |key: &str, id: &Id, list: &str| {
            format!("{} has the {key} {id}, which is not among the {list}", entry::title(&annotation, place))
        };
        let (image, category) = (&annotation.image_id, &annotation.category_id);
        let index = *indices.get(image).ok_or_else(|| unlisted("image_id", image, "images"))?;
        let found = categories.binary_search_by(|(id, _)| id.cmp(category));
        let category = found.map_err(|_| unlisted("category_id", category, "categories"))?;
        groups[index].push((place, category as u32, annotation));
    }
    Ok(groups)
}

/// Dropping the folders from two names can lead both to one file, which would give one of them the wrong labels.
fn check_distinct(entries: &[Entry], images: &[json::Image]) -> Result<(), String> {
    let mut names = HashMap::new();
    for (entry, json::Image { file_name, .. }) in entries.iter().zip(images) {
        if let Some(other) = names.insert(&entry.path, file_name).filter(|other| *other != file_name) {
            return Err(format!("the photos {other} and {file_name} both lead to {}", entry.path.display()));
        }
    }
    Ok(())
}
